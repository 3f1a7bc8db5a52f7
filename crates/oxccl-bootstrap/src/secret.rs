//! The key that ranks share, and the messages that they sign with it.

use std::io;

use hmac::{Hmac, Mac};
use oxccl_os::while_trying;
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use crate::encode;

/// A key. Everything made from it is a keyed hash with its own `purpose`, so no use gives away another.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Secret(pub [u8; 32]);

impl Secret {
    pub fn generate() -> io::Result<Self> {
        random().map(Self)
    }

    pub fn derive(&self, purpose: &str, label: &[u8]) -> Self {
        Self(self.sign(purpose, &[label]))
    }

    /// Identifies the secret without revealing it.
    pub fn public_name(&self) -> String {
        self.sign("public", &[])[..16].iter().map(|byte| format!("{byte:02x}")).collect()
    }

    pub fn sign(&self, purpose: &str, parts: &[&[u8]]) -> [u8; 32] {
        self.hash(purpose, parts).finalize().into_bytes().into()
    }

    pub fn has_signed(&self, purpose: &str, parts: &[&[u8]], signature: &[u8]) -> bool {
        self.hash(purpose, parts).verify_slice(signature).is_ok()
    }

    fn hash(&self, purpose: &str, parts: &[&[u8]]) -> Hmac<Sha256> {
        let mut hash = Hmac::<Sha256>::new_from_slice(&self.0).expect("HMAC takes a key of any length");
        for part in [purpose.as_bytes()].iter().chain(parts) {
            hash.update(&(part.len() as u64).to_le_bytes());
            hash.update(part);
        }
        hash
    }
}

pub(crate) fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    let mut filled = 0;
    while filled < N {
        filled += rustix::io::retry_on_intr(|| getrandom(&mut bytes[filled..], GetRandomFlags::empty()))
            .map_err(while_trying("get random bytes"))?;
    }
    Ok(bytes)
}

/// Each end of a connection draws one.
pub(crate) type Nonce = [u8; 16];

/// A message that proves its sender to know a secret, and is of no use on another connection.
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
