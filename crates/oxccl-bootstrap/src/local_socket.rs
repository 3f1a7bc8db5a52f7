//! One request and one answer between processes that have the same user and know the same secret.
//!
//! The server sends a nonce. The client sends its own nonce and its request, and the server its answer, both signed
//! over the nonces. So the secret never travels, and no packet is of use on another connection.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use oxccl_os::unix_socket::{Connection, Listener, Received, wait_for_news};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::secret::{Nonce, Sealed, Secret, random};
use crate::{Failure, FailureKind, MAX_RANKS, PATIENCE, encode};

/// Beyond this many silent connections the oldest is dropped. If it was a rank after all, it calls again.
const MAX_UNPROVEN: usize = 2 * MAX_RANKS;

fn socket_name(secret: &Secret) -> String {
    format!("oxccl-{}", secret.public_name())
}

fn seal(secret: &Secret, purpose: &str, nonces: &[u8], value: &impl Serialize) -> Vec<u8> {
    encode(&Sealed::new(secret, purpose, nonces, value))
}

fn unseal<T: DeserializeOwned>(secret: &Secret, purpose: &str, nonces: &[u8], packet: &[u8]) -> Option<T> {
    postcard::from_bytes(&postcard::from_bytes::<Sealed>(packet).ok()?.open(secret, purpose, nonces)?).ok()
}

/// The listening side. It never waits for any one connection.
pub(crate) struct LocalServer {
    secret: Secret,
    listener: Listener,
    unproven: VecDeque<(Connection, Nonce)>,
}

/// A caller that has proved itself, and waits for its answer.
pub(crate) struct Client {
    connection: Connection,
    nonces: [Nonce; 2],
}

impl LocalServer {
    /// `None` if a server with this secret is already open.
    pub fn open(secret: Secret) -> io::Result<Option<Self>> {
        Ok(Listener::bind(&socket_name(&secret))?.map(|listener| Self { secret, listener, unproven: VecDeque::new() }))
    }

    /// Waits a short while, or until one of `others` has news, and returns the requests that have come, if any.
    pub fn requests<'a, R: DeserializeOwned>(
        &mut self,
        others: impl Iterator<Item = &'a Connection>,
    ) -> io::Result<Vec<(Client, R)>> {
        let mut sockets = vec![self.listener.as_fd()];
        sockets.extend(self.unproven.iter().map(|(connection, _)| connection.as_fd()));
        for other in others {
            sockets.push(other.as_fd());
        }
        let news = wait_for_news(sockets, PATIENCE)?;

        let mut requests = Vec::new();
        for ((connection, ours), &has_news) in std::mem::take(&mut self.unproven).into_iter().zip(&news[1..]) {
            match if has_news { connection.receive() } else { Ok(Received::NothingYet) } {
                Ok(Received::NothingYet) => self.unproven.push_back((connection, ours)),
                Ok(Received::Packet(packet, _)) => {
                    if let Some((theirs, request)) = unseal(&self.secret, "request", &ours, &packet) {
                        requests.push((Client { connection, nonces: [ours, theirs] }, request));
                    }
                }
                // Whatever a stranger does costs only its own connection.
                Ok(Received::Closed) | Err(_) => {}
            }
        }
        match if news[0] { self.challenge_newcomers() } else { Ok(()) } {
            // While connections are open, there is a descriptor that will come free.
            Err(error) if news.len() == 1 && self.unproven.is_empty() => Err(error),
            _ => Ok(requests),
        }
    }

    fn challenge_newcomers(&mut self) -> io::Result<()> {
        // Bounded, so that a flood of connections cannot keep those already here from being heard.
        for _ in 0..MAX_UNPROVEN / 8 {
            let Some(connection) = self.listener.accept()? else { break };
            let nonce: Nonce = random()?;
            if connection.is_same_user()? && connection.send(&nonce, None).is_ok() {
                if self.unproven.len() == MAX_UNPROVEN {
                    self.unproven.pop_front();
                }
                self.unproven.push_back((connection, nonce));
            }
        }
        Ok(())
    }

    /// Answers, and gives back the connection.
    pub fn answer(
        &self,
        client: Client,
        answer: &impl Serialize,
        descriptor: Option<BorrowedFd<'_>>,
    ) -> io::Result<Connection> {
        let packet = seal(&self.secret, "answer", client.nonces.as_flattened(), answer);
        client.connection.send(&packet, descriptor)?;
        Ok(client.connection)
    }
}

/// What a server sent back.
pub(crate) struct Answer<A> {
    pub value: A,
    pub descriptor: Option<OwnedFd>,
    pub connection: Connection,
}

/// Asks the server of `secret` once. `None` if it is not open, or closed without an answer. `go_on` can end the wait.
pub(crate) fn ask<A: DeserializeOwned>(
    secret: &Secret,
    request: &impl Serialize,
    go_on: &impl Fn() -> Result<(), Failure>,
) -> Result<Option<Answer<A>>, Failure> {
    let name = socket_name(secret);
    let impostor = |who| {
        Failure::new(
            FailureKind::InvalidUsage,
            vec![],
            format!("the socket @{name} for this unique id belongs to {who}"),
        )
    };
    let Some(connection) = Connection::connect(&name)? else { return Ok(None) };
    if !connection.is_same_user()? {
        return Err(impostor("another user; all ranks must run as the same one"));
    }
    let next_packet = || loop {
        wait_for_news([connection.as_fd()], PATIENCE)?;
        match connection.receive()? {
            Received::Packet(packet, descriptor) => return Ok::<_, Failure>(Some((packet, descriptor))),
            Received::Closed => return Ok(None),
            Received::NothingYet => go_on()?,
        }
    };

    let Some((theirs, _)) = next_packet()? else { return Ok(None) };
    let ours: Nonce = random()?;
    connection.send(&seal(secret, "request", &theirs, &(ours, request)), None)?;
    let Some((packet, descriptor)) = next_packet()? else { return Ok(None) };
    let value = unseal(secret, "answer", &[&theirs[..], &ours].concat(), &packet)
        .ok_or_else(|| impostor("a program that does not know the id"))?;
    Ok(Some(Answer { value, descriptor, connection }))
}

/// Repeats `attempt` until it has a result or `go_on` fails. Pauses grow with the time waited, so they add little to
/// it.
pub(crate) fn keep_trying<T>(
    go_on: &impl Fn() -> Result<(), Failure>,
    mut attempt: impl FnMut() -> Result<Option<T>, Failure>,
) -> Result<T, Failure> {
    let start = Instant::now();
    loop {
        if let Some(result) = attempt()? {
            return Ok(result);
        }
        go_on()?;
        // Not `thread::sleep`, which a storm of signals can prolong without end.
        wait_for_news([], (start.elapsed() / 8).clamp(Duration::from_micros(100), Duration::from_millis(5)))?;
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;
    use crate::{JoinOptions, LocalComm, UniqueId};

    fn connect(secret: &Secret) -> Connection {
        keep_trying(&|| Ok(()), || Ok(Connection::connect(&socket_name(secret))?)).unwrap()
    }

    /// `None` once the peer has hung up.
    fn next_packet(connection: &Connection) -> Option<Vec<u8>> {
        loop {
            match connection.receive().unwrap() {
                Received::Packet(packet, _) => return Some(packet),
                Received::Closed => return None,
                Received::NothingYet => drop(wait_for_news([connection.as_fd()], PATIENCE)),
            }
        }
    }

    #[test]
    fn junk_and_silence_neither_stall_nor_fail_set_up() {
        let id = UniqueId::generate().unwrap();
        let host = thread::spawn(move || LocalComm::join(&id, 0, 2, JoinOptions::default()));
        let silent: Vec<_> = (0..MAX_UNPROVEN + 10).map(|_| connect(&id.secret)).collect();
        drop(connect(&id.secret));
        for junk in [&[][..], b"x", &[0; 64], &[0xff; 20_000]] {
            let stranger = connect(&id.secret);
            stranger.send(junk, Some(io::stdin().as_fd())).unwrap();
            next_packet(&stranger);
            assert_eq!(next_packet(&stranger), None);
        }
        assert!(next_packet(&silent[0]).is_some() && next_packet(&silent[0]).is_none(), "the oldest makes room");
        LocalComm::join(&id, 1, 2, JoinOptions::default()).unwrap();
        host.join().unwrap().unwrap();
    }

    #[test]
    fn a_request_needs_the_secret_and_this_connections_nonce() {
        let [secret, wrong] = [(); 2].map(|()| Secret::generate().unwrap());
        let mut server = LocalServer::open(secret).unwrap().unwrap();
        for (key, fresh_nonce, expected) in [(wrong, true, 0), (secret, false, 0), (secret, true, 1)] {
            let client = connect(&secret);
            assert!(server.requests::<u8>(std::iter::empty()).unwrap().is_empty());
            let mut nonce = next_packet(&client).unwrap();
            nonce[0] ^= u8::from(!fresh_nonce);
            client.send(&seal(&key, "request", &nonce, &(Nonce::default(), 7u8)), None).unwrap();
            assert_eq!(server.requests::<u8>(std::iter::empty()).unwrap().len(), expected);
        }
    }

    #[test]
    fn an_answer_needs_the_secret() {
        let id = UniqueId::generate().unwrap();
        let listener = Listener::bind(&socket_name(&id.secret)).unwrap().unwrap();
        let guest = thread::spawn(move || LocalComm::join(&id, 1, 2, JoinOptions::default()));
        let connection = keep_trying(&|| Ok(()), || Ok(listener.accept()?)).unwrap();
        connection.send(&Nonce::default(), None).unwrap();
        connection.send(&next_packet(&connection).unwrap(), None).unwrap();
        let failure = guest.join().unwrap().unwrap_err();
        assert!(failure.message.contains("does not know the id"), "{failure}");
    }
}
