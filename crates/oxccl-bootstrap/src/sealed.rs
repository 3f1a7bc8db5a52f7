//! A message that proves its sender to know a secret, and is of no use on another connection.

use serde::{Deserialize, Serialize};

use crate::encode;
use crate::id::Secret;

/// Each end of a connection draws one.
pub(crate) type Nonce = [u8; 16];

#[derive(Serialize, Deserialize)]
pub(crate) struct Sealed {
    signature: [u8; 32],
    body: Vec<u8>,
}

impl Sealed {
    pub fn new(secret: &Secret, purpose: &str, nonces: &[u8], value: &impl Serialize) -> Self {
        let body = encode(value);
        Self { signature: secret.sign(purpose, &[nonces, &body]), body }
    }

    /// The encoded value, if it was sealed with the same three.
    pub fn open(self, secret: &Secret, purpose: &str, nonces: &[u8]) -> Option<Vec<u8>> {
        secret.has_signed(purpose, &[nonces, &self.body], &self.signature).then_some(self.body)
    }
}
