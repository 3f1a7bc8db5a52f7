//! The first three messages of every connection.
//!
//! The listener greets with a nonce. The caller sends its own nonce and its request, and the listener its answer, both
//! signed over the nonces. So the secret never travels, and no message is of use on another connection. If the processes
//! encrypt, TLS starts after the greeting.

use std::io;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Connection;
use super::encryption::{Key, is_encrypted};
use crate::secret::{Nonce, Sealed, Secret, random};

/// Holds a claim with the longest failure.
pub(crate) const MAX_BYTES: usize = 8192;
/// The last byte is the version of these three messages.
const MAGIC: [u8; 8] = *b"oxcclnt\x02";

/// Tells the secrets of one listener apart without revealing them.
pub(crate) type Name = [u8; 16];

pub(crate) fn name_of(secret: &Secret) -> Name {
    *secret.sign("network name", &[]).first_chunk().expect("a signature is longer than a name")
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Greeting {
    magic: [u8; 8],
    nonce: Nonce,
    is_encrypted: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Hello {
    pub to: Name,
    nonce: Nonce,
    request: Sealed,
}

/// `None` if the listener has nobody of that name, or the proof was wrong.
pub(crate) type Reply = Option<Sealed>;

/// What both ends of one connection sign with.
pub(crate) struct Session {
    secret: Secret,
    nonces: [Nonce; 2],
}

impl Session {
    fn seal(&self, purpose: &str, value: &impl Serialize) -> Sealed {
        Sealed::new(&self.secret, purpose, self.nonces.as_flattened(), value)
    }

    fn unseal(&self, purpose: &str, sealed: Sealed) -> Option<Vec<u8>> {
        sealed.open(&self.secret, purpose, self.nonces.as_flattened())
    }

    pub fn reply(&self, answer: &impl Serialize) -> Reply {
        Some(self.seal("network answer", answer))
    }

    pub fn answer_in<A: DeserializeOwned>(&self, reply: Reply) -> Option<A> {
        postcard::from_bytes(&self.unseal("network answer", reply?)?).ok()
    }
}

impl Greeting {
    pub fn new() -> io::Result<Self> {
        Ok(Self { magic: MAGIC, nonce: random()?, is_encrypted: is_encrypted() })
    }

    /// Each end's next step after the greeting. An end that has a key never goes on without it.
    pub fn secure(&self, connection: &mut Connection, is_caller: bool) -> io::Result<()> {
        let refusal = match (Key::current(), self.is_encrypted) {
            (None, false) => return Ok(()),
            (Some(key), true) => return connection.stream.encrypt(&key, is_caller),
            (Some(_), false) => "it does not encrypt, but this process does; see ncclSetEncryption",
            (None, true) => "it encrypts, but this process does not; see ncclSetEncryption",
        };
        Err(io::Error::new(io::ErrorKind::InvalidData, refusal))
    }

    /// The caller's part.
    pub fn hello(&self, secret: Secret, request: &impl Serialize) -> io::Result<(Hello, Session)> {
        if self.magic != MAGIC {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "it is not this version of oxccl"));
        }
        let session = Session { secret, nonces: [self.nonce, random()?] };
        let request = session.seal("network request", request);
        Ok((Hello { to: name_of(&secret), nonce: session.nonces[1], request }, session))
    }

    /// The listener's part: the encoded request, if its sender knows `secret`.
    pub fn verify(&self, secret: Secret, hello: Hello) -> Option<(Vec<u8>, Session)> {
        let session = Session { secret, nonces: [self.nonce, hello.nonce] };
        Some((session.unseal("network request", hello.request)?, session))
    }
}

/// A connection that has proved itself, and waits for its answer.
pub(crate) struct Caller {
    pub connection: Connection,
    pub request: Vec<u8>,
    pub session: Session,
}

impl Caller {
    pub fn request<R: DeserializeOwned>(&self) -> Option<R> {
        postcard::from_bytes(&self.request).ok()
    }

    pub fn answer(mut self, answer: &impl Serialize) -> Connection {
        self.connection.send(&self.session.reply(answer));
        self.connection
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::encode;

    #[test]
    fn a_proof_needs_the_secret_and_this_connections_nonces() {
        let [secret, wrong] = [(); 2].map(|()| Secret::generate().unwrap());
        let [greeting, other] = [(); 2].map(|()| Greeting::new().unwrap());
        assert!(greeting.verify(secret, greeting.hello(wrong, &7u8).unwrap().0).is_none());
        assert!(greeting.verify(secret, other.hello(secret, &7u8).unwrap().0).is_none());

        let [(hello, caller), (_, earlier)] = [(); 2].map(|()| greeting.hello(secret, &7u8).unwrap());
        assert!(!encode(&hello).windows(32).any(|bytes| bytes == encode(&secret)));
        let (request, listener) = greeting.verify(secret, hello).unwrap();
        assert_eq!((request, caller.answer_in(listener.reply(&9u8))), (vec![7], Some(9u8)));
        assert_eq!(caller.answer_in::<u8>(earlier.reply(&9u8)), None);
        assert_eq!(caller.answer_in::<u8>(Some(caller.seal("network request", &7u8))), None, "an echo");
    }
}
