//! The process's key for its connections between hosts.

use crate::{Error, Result};

/// Encrypts all that this process sends to other hosts with TLS 1.3, or stops that. Every process of a job must give the
/// same `key`, which should be 32 random bytes or more, before it makes a communicator.
///
/// Only TCP can encrypt, so RDMA and net plugins are then not used. The key cannot change while the process has a
/// communicator on several hosts. If a key is refused, no communicator is made until a call succeeds.
pub fn set_encryption(key: Option<&[u8]>) -> Result<()> {
    oxccl_bootstrap::set_encryption(key).map_err(Error::of)
}
