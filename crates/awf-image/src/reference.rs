//! What a user calls an image. Parsing touches neither the network nor the file it names.

use crate::digest::Digest;
use crate::error::{Context, Error, Result};
use std::fmt;
use std::path::{Component, PathBuf};

pub(crate) const DOCKER_HUB: &str = "docker.io";

#[derive(Debug)]
pub(crate) enum Reference {
    Remote(Remote),
    /// A layout directory or an archive, and which of its images is meant.
    Local {
        path: PathBuf,
        name: Option<String>,
    },
}

#[derive(Debug, PartialEq)]
pub(crate) struct Remote {
    /// A host, perhaps with a port.
    pub registry: String,
    pub repository: String,
    pub version: Version,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Version {
    Tag(String),
    Digest(Digest),
}

impl Reference {
    pub fn parse(text: &str) -> Result<Self> {
        let invalid = |why| Error::Reference { reference: text.to_owned(), why };
        if text.contains(char::is_control) {
            return Err(invalid("it holds a control character"));
        }
        let prefixes = ["oci:", "oci-archive:", "docker-archive:"];
        let (path, name) = match prefixes.iter().find_map(|prefix| text.strip_prefix(prefix)) {
            Some(rest) => rest.split_once(':').map_or((rest, None), |(a, b)| (a, Some(b.into()))),
            None if looks_like_a_path(text) => (text, None),
            None => return Remote::parse(text).map(Self::Remote).map_err(invalid),
        };
        let absolute = std::path::absolute(path).to(format_args!("locate {path:?}"))?;
        let mut path = PathBuf::new();
        for part in absolute.components() {
            path.push(part);
            if part == Component::ParentDir {
                path = path.canonicalize().unwrap_or(path);
            }
        }
        Ok(Self::Local { path, name })
    }
}

fn looks_like_a_path(text: &str) -> bool {
    let lower = text.to_ascii_lowercase();
    let is_archive = [".tar", ".tar.gz", ".tgz", ".tar.zst"].iter().any(|end| lower.ends_with(end));
    text.starts_with(['/', '.']) || is_archive && !text.contains(':')
}

impl Remote {
    pub fn parse(text: &str) -> std::result::Result<Self, &'static str> {
        let text = text.strip_prefix("docker://").unwrap_or(text);
        if text.contains("://") {
            return Err("write REGISTRY/NAME:TAG, with no scheme");
        }
        let (text, digest) = match text.split_once('@') {
            Some((text, digest)) => (text, Some(Digest::parse(digest).ok_or(Digest::FORM)?)),
            None => (text, None),
        };
        let (name, tag) = match text.rsplit_once(':') {
            Some((name, tag)) if !tag.contains('/') => (name, tag),
            _ => (text, "latest"),
        };
        let (host, path) = match name.split_once('/') {
            Some((host, path)) if host.contains(['.', ':']) || host == "localhost" => (host, path),
            _ => (DOCKER_HUB, name),
        };
        let alphanumeric = |c: char| c.is_ascii_alphanumeric();
        let is_word = |word: &str, marks: &str, longest: usize| {
            (1..=longest).contains(&word.len())
                && word.chars().all(|c| alphanumeric(c) || marks.contains(c))
        };
        if !is_word(host, ".-:[]", 255) {
            return Err("the registry is a host name or address, perhaps with a port");
        }
        if !is_word(path, "._-/", 255)
            || path.contains(|c: char| c.is_ascii_uppercase())
            || !path.split('/').all(|p| p.starts_with(alphanumeric) && p.ends_with(alphanumeric))
        {
            return Err("a name is lower-case letters and digits joined by . _ - or /, \
                and a path begins with / or ./");
        }
        if !is_word(tag, "._-", 128) || tag.starts_with(['.', '-']) {
            return Err("a tag is up to 128 letters, digits and . _ -");
        }
        let registry = canonical_registry(host);
        let is_official = registry == DOCKER_HUB && !path.contains('/');
        Ok(Self {
            registry,
            repository: if is_official { format!("library/{path}") } else { path.to_owned() },
            version: digest.map_or_else(|| Version::Tag(tag.to_owned()), Version::Digest),
        })
    }
}

pub(crate) fn canonical_registry(host: &str) -> String {
    match host.to_ascii_lowercase().as_str() {
        "index.docker.io" | "registry-1.docker.io" => DOCKER_HUB.to_owned(),
        other => other.to_owned(),
    }
}

/// The one spelling under which an image is stored. It parses back to the same reference.
impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Remote(Remote { registry, repository, version }) => match version {
                Version::Tag(tag) => write!(f, "{registry}/{repository}:{tag}"),
                Version::Digest(digest) => write!(f, "{registry}/{repository}@{digest}"),
            },
            Self::Local { path, name: None } => write!(f, "{}", path.display()),
            Self::Local { path, name: Some(name) } => write!(f, "oci:{}:{name}", path.display()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_image_share_a_name() {
        let pinned = format!("r.example/a@{}", Digest::of(b""));
        let here = std::env::current_dir().unwrap().join("app.tar").display().to_string();
        for (given, name) in [
            ("debian", "docker.io/library/debian:latest"),
            ("index.docker.io/debian:12", "docker.io/library/debian:12"),
            ("docker://team/app", "docker.io/team/app:latest"),
            ("R.Example:5000/a/b", "r.example:5000/a/b:latest"),
            ("[::1]:5000/a:V1.tar", "[::1]:5000/a:V1.tar"),
            ("localhost/a", "localhost/a:latest"),
            (&pinned.replace('@', ":1@"), &pinned),
            ("app.tar", &here),
            ("./src/../app.tar", &here),
            ("oci-archive:app.tar", &here),
            ("/x/./layout/", "/x/layout"),
            ("docker-archive:/x.tar:app:1", "oci:/x.tar:app:1"),
        ] {
            assert_eq!(Reference::parse(given).unwrap().to_string(), name);
            assert_eq!(Reference::parse(name).unwrap().to_string(), name);
        }
    }

    #[test]
    fn nothing_but_a_name_can_reach_a_url() {
        let bad = "|App|a/../b|a//b|a?x|a:|a:..|a:b#c|a@sha256:12|a b|a\n|https://r.example/a|r.example/|r.example#/a";
        for text in bad.split('|') {
            assert!(matches!(Reference::parse(text), Err(Error::Reference { .. })), "{text:?}");
        }
    }
}
