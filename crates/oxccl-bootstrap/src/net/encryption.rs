//! The process's key for TLS 1.3.
//!
//! Both ends make the same Ed25519 key pair from the shared key, present it as a raw public key (RFC 7250), and accept
//! no other. So each proves that it has the shared key, and the keys of the traffic are new for every connection.

use std::io;
use std::sync::{Arc, Mutex};

use oxccl_os::lock;
use rustls::client::AlwaysResolvesClientRawPublicKeys;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, ring, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, ClientConnection, DigitallySignedStruct, Error, ServerConfig, ServerConnection};
use rustls::{DistinguishedName, SignatureScheme};

use crate::secret::Secret;
use crate::{Failure, FailureKind};

/// What precedes the seed of an Ed25519 key in PKCS #8 (RFC 8410).
const PKCS8_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

static STATE: Mutex<State> = Mutex::new(State { key: None, jobs: 0, lacks_key: false });

struct State {
    key: Option<Key>,
    jobs: usize,
    /// Whether the last key was refused. The program may not have looked at the result.
    lacks_key: bool,
}

#[derive(Clone)]
pub(crate) struct Key {
    seed: Secret,
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
}

/// Keeps the key as it is, since a job makes connections for as long as it lasts.
pub(crate) struct KeyInUse(());

/// Has all later connections of this process encrypted with `key`, or with none.
pub fn set_encryption(key: Option<&[u8]>) -> Result<(), Failure> {
    let mut state = lock(&STATE);
    let outcome = state.set(key);
    state.lacks_key = outcome.is_err() && (key.is_some() || state.lacks_key);
    outcome
}

fn misuse(message: &str) -> Failure {
    Failure::new(FailureKind::InvalidUsage, Vec::new(), message)
}

impl State {
    fn set(&mut self, key: Option<&[u8]>) -> Result<(), Failure> {
        if key.is_some_and(<[u8]>::is_empty) {
            return Err(Failure::invalid_argument("the encryption key is empty"));
        }
        let seed = key.map(|key| Secret([0; 32]).derive("encryption", key));
        if self.key.as_ref().map(|key| key.seed) != seed {
            if self.jobs > 0 {
                return Err(misuse(
                    "encryption cannot be changed while this process has a communicator on several hosts",
                ));
            }
            self.key = seed.map(Key::new).transpose().map_err(io::Error::other)?;
        }
        Ok(())
    }
}

/// Refuses to start a job without the key that the program wanted.
pub(crate) fn check() -> Result<(), Failure> {
    match lock(&STATE).lacks_key {
        true => Err(misuse("the last encryption key was refused, so no communicator is made until one is set")),
        false => Ok(()),
    }
}

/// Whether this process encrypts its connections.
pub fn is_encrypted() -> bool {
    lock(&STATE).key.is_some()
}

impl KeyInUse {
    pub fn new() -> Self {
        lock(&STATE).jobs += 1;
        Self(())
    }
}

impl Drop for KeyInUse {
    fn drop(&mut self) {
        lock(&STATE).jobs -= 1;
    }
}

impl Key {
    pub fn current() -> Option<Self> {
        lock(&STATE).key.clone()
    }

    fn new(seed: Secret) -> Result<Self, Error> {
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, but the provider that has is slow to build"
        )]
        let provider = Arc::new(ring::default_provider());
        let private = ring::sign::any_eddsa_type(&[PKCS8_PREFIX, &seed.0].concat().into())?;
        let public = CertificateDer::from(private.public_key().expect("an Ed25519 key has one").to_vec());
        let verifier = Arc::new(SameKey(public.clone(), provider.signature_verification_algorithms));
        let own = Arc::new(CertifiedKey::new(vec![public], private));
        let client = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(verifier.clone())
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(own.clone())));
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(own)));
        server.send_tls13_tickets = 0;
        Ok(Self { seed, client: client.into(), server: server.into() })
    }

    pub fn session(&self, is_caller: bool) -> io::Result<rustls::Connection> {
        // The name is not looked at, and an address is not even sent.
        let name = ServerName::from(std::net::Ipv4Addr::UNSPECIFIED);
        match is_caller {
            true => ClientConnection::new(self.client.clone(), name).map(Into::into),
            false => ServerConnection::new(self.server.clone()).map(Into::into),
        }
        .map_err(io::Error::other)
    }
}

/// Accepts a peer that signs with this end's own key.
#[derive(Debug)]
struct SameKey(CertificateDer<'static>, WebPkiSupportedAlgorithms);

impl SameKey {
    fn check(&self, theirs: &CertificateDer<'_>) -> Result<(), Error> {
        if *theirs == self.0 { Ok(()) } else { Err(Error::General("it has another encryption key".into())) }
    }
}

/// The methods that the two verifiers share.
macro_rules! signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature_with_raw_key(message, &self.0.as_ref().into(), signature, &self.1)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for SameKey {
    fn verify_server_cert(
        &self,
        theirs: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(theirs).map(|()| ServerCertVerified::assertion())
    }

    signatures!();
}

impl ClientCertVerifier for SameKey {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        theirs: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(theirs).map(|()| ClientCertVerified::assertion())
    }

    signatures!();
}
