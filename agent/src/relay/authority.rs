//! A sandbox's own certificate authority. Its key never enters the sandbox.

use std::io;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::kx_group;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use rustls::server::{ResolvesServerCert, ServerSessionMemoryCache, StoresServerSessions};
use rustls::sign::{CertifiedKey, SigningKey, SingleCertAndKey};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use serde::{Deserialize, Serialize};

use super::bundle::{self, CallerTrust};
use crate::policy::Name;

/// How many names' certificates are kept. A wildcard rule can bring any number.
const MOST_NAMES: usize = 256;
const MOST_SESSIONS: usize = 256;
/// Certificates start this long ago, for a clock that is set back, and last as long as any sandbox.
const VALIDITY: [SignedDuration; 2] =
    [SignedDuration::from_hours(-48), SignedDuration::from_hours(10 * 365 * 24)];
const PROTOCOLS: [&[u8]; 3] = [b"h2", b"http/1.1", b"http/1.0"];

/// Holds the authority, which is made when it is first needed.
#[derive(Default)]
pub struct Keys(Mutex<Option<Arc<Authority>>>);

#[derive(Serialize, Deserialize)]
struct Saved {
    key: Vec<u8>,
    roots: String,
}

impl Keys {
    /// Writes the files by which clients trust the sandbox's authority, and returns the
    /// environment variables that point them there. `directory` must be the engine's own.
    pub fn provide(
        &self,
        directory: &Path,
        caller: &CallerTrust,
    ) -> io::Result<Vec<(String, String)>> {
        let authority = self.get_or_make(&caller.roots)?;
        bundle::write(directory, &authority.certificate, caller)
    }

    /// The private key and the caller's roots, if there is an authority yet. Keep them from all but root.
    pub fn save(&self) -> Option<Vec<u8>> {
        let authority = self.0.lock().clone()?;
        serde_json::to_vec(&Saved {
            key: authority.issuer.key().serialize_der(),
            roots: authority.roots.clone(),
        })
        .ok()
    }

    /// Goes on with the authority that a sandbox trusts already. Call it before the relay serves.
    pub fn restore(&self, saved: &[u8]) -> io::Result<()> {
        let Saved { key, roots } = serde_json::from_slice(saved)?;
        let authority = Authority::new(KeyPair::try_from(key).map_err(io::Error::other)?, roots)?;
        *self.0.lock() = Some(authority.into());
        Ok(())
    }

    pub(super) fn authority(&self) -> io::Result<Arc<Authority>> {
        self.get_or_make("")
    }

    fn get_or_make(&self, roots: &str) -> io::Result<Arc<Authority>> {
        let mut slot = self.0.lock();
        if let Some(authority) = &*slot {
            return Ok(authority.clone());
        }
        let authority = Authority::new(new_key()?, roots.to_owned())?;
        Ok(slot.insert(authority.into()).clone())
    }
}

pub(super) struct Authority {
    issuer: Issuer<'static, KeyPair>,
    pub certificate: CertificateDer<'static>,
    /// What the caller trusts besides the host's roots, as PEM.
    roots: String,
    provider: Arc<CryptoProvider>,
    /// One key serves every name.
    leaf: (KeyPair, Arc<dyn SigningKey>),
    sessions: Arc<dyn StoresServerSessions>,
    servers: Mutex<HashMap<Name, Arc<ServerConfig>>>,
    /// Without and with HTTP/2.
    clients: OnceLock<[Arc<ClientConfig>; 2]>,
}

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but it builds with no more than a C compiler"
)]
pub(super) fn provider() -> Arc<CryptoProvider> {
    // P-384 comes first by default, and costs many times what the others do.
    let kx_groups = vec![kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1];
    CryptoProvider { kx_groups, ..rustls::crypto::ring::default_provider() }.into()
}

fn new_key() -> io::Result<KeyPair> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).map_err(io::Error::other)
}

impl Authority {
    /// The subject follows from the key, so that a restored authority is the same to its clients.
    fn new(key: KeyPair, roots: String) -> io::Result<Self> {
        let mark = data_encoding::HEXLOWER.encode(&key.public_key_raw()[1..9]);
        let mut params = params(&format!("egresswall sandbox CA {mark}"), &[])?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let certificate = params.self_signed(&key).map_err(io::Error::other)?.into();
        let (provider, leaf) = (provider(), new_key()?);
        let signer = provider
            .key_provider
            .load_private_key(PrivatePkcs8KeyDer::from(leaf.serialize_der()).into());
        Ok(Self {
            issuer: Issuer::new(params, key),
            certificate,
            roots,
            provider,
            leaf: (leaf, signer.map_err(io::Error::other)?),
            sessions: ServerSessionMemoryCache::new(MOST_SESSIONS),
            servers: Mutex::default(),
            clients: OnceLock::new(),
        })
    }

    /// How to face a client that asks for `name`.
    pub fn server(&self, name: &Name) -> io::Result<Arc<ServerConfig>> {
        if let Some(config) = self.servers.lock().get(name) {
            return Ok(config.clone());
        }
        // A common name holds 64 characters, and clients go by the alternative one.
        let name_text = name.as_str();
        let mut params =
            params(&name_text[name_text.len().saturating_sub(64)..], &[name.to_string()])?;
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let certificate = params.signed_by(&self.leaf.0, &self.issuer).map_err(io::Error::other)?;
        let resolver: Arc<dyn ResolvesServerCert> = Arc::new(SingleCertAndKey::from(
            CertifiedKey::new(vec![certificate.into()], self.leaf.1.clone()),
        ));

        let builder = ServerConfig::builder_with_provider(self.provider.clone())
            .with_safe_default_protocol_versions();
        let mut config =
            builder.map_err(io::Error::other)?.with_no_client_auth().with_cert_resolver(resolver);
        config.alpn_protocols = PROTOCOLS.map(Vec::from).into();
        config.session_storage = self.sessions.clone();
        let mut servers = self.servers.lock();
        if servers.len() >= MOST_NAMES {
            servers.clear();
        }
        Ok(servers.entry(name.clone()).or_insert(config.into()).clone())
    }

    /// How to reach an origin, whose certificate is always verified.
    pub fn client(&self, offer_two: bool) -> io::Result<Arc<ClientConfig>> {
        if let Some(configs) = self.clients.get() {
            return Ok(configs[usize::from(offer_two)].clone());
        }
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(
            bundle::host_roots()?.1.into_iter().chain(bundle::certificates(self.roots.as_bytes())),
        );
        let builder = ClientConfig::builder_with_provider(self.provider.clone())
            .with_safe_default_protocol_versions();
        let config =
            builder.map_err(io::Error::other)?.with_root_certificates(roots).with_no_client_auth();
        let offering = |protocols: &[&[u8]]| {
            let mut config = config.clone();
            config.alpn_protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
            Arc::new(config)
        };
        Ok(self.clients.get_or_init(|| [offering(&PROTOCOLS[1..2]), offering(&PROTOCOLS[..2])])
            [usize::from(offer_two)]
        .clone())
    }
}

fn params(common_name: &str, names: &[String]) -> io::Result<CertificateParams> {
    let mut params = CertificateParams::new(names).map_err(io::Error::other)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    [params.not_before, params.not_after] = VALIDITY.map(|offset| {
        let day = Offset::UTC.to_datetime(Timestamp::now() + offset);
        rcgen::date_time_ymd(day.year().into(), day.month() as u8, day.day() as u8)
    });
    // Left alone, the serial would follow from the key, and browsers refuse one that is used twice.
    let mut serial = [0; 16];
    rustix::rand::getrandom(&mut serial, rustix::rand::GetRandomFlags::empty())?;
    serial[0] = serial[0] & 0x3f | 0x40;
    params.serial_number = Some(serial.to_vec().into());
    Ok(params)
}
