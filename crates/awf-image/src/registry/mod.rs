//! A client for the pulling half of the OCI distribution protocol.

mod auth;
mod transport;

use crate::digest::Digest;
use crate::error::{Error, Result, parse_json};
use crate::manifest::{Blob, Document, Manifest, Source, read_document};
use crate::reference::{DOCKER_HUB, Remote, Version};
use std::io::Read;
use std::path::PathBuf;
use transport::{Answer, Transport};

/// What a pull from a registry takes from the caller's surroundings.
#[derive(Default)]
pub struct Access {
    /// The certificate authorities to trust.
    pub roots: Vec<rustls::pki_types::CertificateDer<'static>>,
    /// The values of `HTTPS_PROXY` and `NO_PROXY`.
    pub proxy: Option<String>,
    pub no_proxy: String,
    /// Docker's `config.json`, which need not exist.
    pub docker_config: PathBuf,
}

pub(crate) struct Registry<'a> {
    remote: &'a Remote,
    access: &'a Access,
    transport: Transport,
    authorization: Option<String>,
}

impl<'a> Registry<'a> {
    pub fn new(remote: &'a Remote, access: &'a Access) -> Result<Self> {
        Ok(Self { remote, access, transport: Transport::new(access)?, authorization: None })
    }

    pub fn manifest(&mut self) -> Result<Manifest> {
        let what = "the manifest";
        let bytes = match &self.remote.version {
            Version::Digest(digest) => self.document(&Blob::Manifest(*digest), what)?,
            Version::Tag(tag) => {
                let answer = self.get(&format!("manifests/{tag}"))?;
                let claimed = answer.header("docker-content-digest").and_then(Digest::parse);
                let bytes = read_document(answer.into_reader(), what)?;
                claimed.map_or(Ok(()), |wanted| Digest::of(&bytes).expect(wanted, what))?;
                bytes
            }
        };
        parse_json::<Document>(&bytes, what)?.follow(self)
    }

    fn get(&mut self, path: &str) -> Result<Answer> {
        let Remote { registry, repository, .. } = self.remote;
        let host = if registry == DOCKER_HUB { "registry-1.docker.io" } else { registry };
        let path = format!("/v2/{repository}/{path}");
        let mut answer = self.transport.ask_registry(host, &path, self.authorization.as_deref())?;
        // A token may run out between two layers. A host that we were redirected to gets no say in
        // where credentials go.
        if answer.status() == 401 && !answer.left_origin {
            self.authorization = auth::answer(&answer, self.remote, self.access, &self.transport)?;
            answer = self.transport.ask_registry(host, &path, self.authorization.as_deref())?;
        }
        match answer.status() {
            200 => Ok(answer),
            401 | 403 if !answer.left_origin => Err(auth::denied(answer, self.remote, self.access)),
            404 => Err(Error::Registry(format!("{}; check the name and tag", answer.describe()))),
            _ => Err(Error::Registry(answer.describe())),
        }
    }
}

impl Source for Registry<'_> {
    fn open(&mut self, blob: &Blob) -> Result<Box<dyn Read + '_>> {
        let path = match blob {
            Blob::Manifest(digest) => format!("manifests/{digest}"),
            Blob::Content { digest, .. } => format!("blobs/{digest}"),
            Blob::Member { .. } => unreachable!("only an archive names its members"),
        };
        Ok(Box::new(self.get(&path)?.into_reader()))
    }
}
