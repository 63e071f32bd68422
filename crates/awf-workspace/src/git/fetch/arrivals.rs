//! Hashes the loose objects, packs and LFS objects that a guest left.

use std::collections::HashSet;
use std::path::Path;

use super::Fetch;
use crate::apply::plan::Inputs;
use crate::content::Content;
use crate::git::objects::{Fault, Id, Kind, Link, Object, Pack, digest_of, parse_id, verify_loose};
use crate::node::{Blob, Node};
use crate::path::{HostPath, below, bytes};

const SHA256_BYTES: usize = 32;
/// Holes cost a guest nothing, and would all have to be hashed.
const MAX_HOLE_BYTES: u64 = 4 << 30;

/// Files that come back together or not at all.
#[derive(Default)]
pub(super) struct Arrival {
    pub files: Vec<HostPath>,
    /// Those that the host does not have.
    pub objects: Vec<(Id, Kind)>,
    pub links: HashSet<Link>,
    /// It came from a partial clone's remote, which promises all that it refers to.
    pub is_promised: bool,
}

/// Whatever else lies among the objects is an index or a cache, which git makes again.
pub(super) fn read(
    inputs: Inputs<'_>,
    fetch: &Fetch,
    refusals: &mut Vec<(HostPath, Fault)>,
) -> Vec<Arrival> {
    let mut reader = Reader { inputs, fetch, hole_bytes: 0 };
    let mut arrivals = Vec::new();
    for (path, _) in below(&inputs.set.entries, &fetch.directory) {
        let is_on_host = || fetch.survives && !matches!(inputs.files.trees.stamp(path), Ok(None));
        let inner = path.strip_prefix(&fetch.directory).unwrap_or(path);
        let names: Vec<_> = bytes(inner).split(|&byte| byte == b'/').collect();
        if !matches!(names[0], b"objects" | b"lfs") || reader.node(path).is_none() || is_on_host() {
            continue;
        }
        let arrival = match names[..] {
            [b"objects", b"pack", name] if is_pack_name(name) => reader.pack(path),
            [b"objects", head @ [_, _], tail]
                if let Some(id) = parse_name(&[head, tail].concat(), fetch.hash_bytes) =>
            {
                reader.loose(path, id)
            }
            [b"lfs", b"objects", first, second, name]
                if name.starts_with(&[first, second].concat())
                    && first.len() == 2
                    && second.len() == 2 =>
            {
                reader.lfs(path, name)
            }
            _ => continue,
        };
        match arrival {
            Ok(arrival) => arrivals.extend(arrival),
            Err(fault) => refusals.push((path.clone(), fault)),
        }
    }
    arrivals
}

fn parse_name(name: &[u8], hash_bytes: usize) -> Option<Id> {
    parse_id(name, hash_bytes).filter(|_| !name.iter().any(u8::is_ascii_uppercase))
}

fn is_pack_name(name: &[u8]) -> bool {
    name.strip_suffix(b".pack")
        .is_some_and(|stem| stem.iter().all(|byte| byte.is_ascii_alphanumeric() || *byte == b'-'))
}

struct Reader<'a> {
    inputs: Inputs<'a>,
    fetch: &'a Fetch,
    hole_bytes: u64,
}

impl<'a> Reader<'a> {
    /// A file that the guest only touched is among the objects of the launch.
    fn node(&self, path: &Path) -> Option<(u64, &'a Blob)> {
        match &self.inputs.set.entries.get(path)?.node {
            Some(Node::File { size, blob, .. }) if *blob != Blob::InPlace => Some((*size, blob)),
            _ => None,
        }
    }

    fn content(&mut self, path: &Path) -> Result<Content<'a>, Fault> {
        let (size, blob) = self.node(path).ok_or(Fault::Malformed("the pack has no index"))?;
        let content = self.inputs.files.content(path, size, blob)?;
        let hole_bytes =
            content.size() - content.spans().iter().map(|(_, length)| length).sum::<u64>();
        if hole_bytes > MAX_HOLE_BYTES - self.hole_bytes {
            return Err(Fault::TooLarge);
        }
        self.hole_bytes += hole_bytes;
        Ok(content)
    }

    fn loose(&mut self, path: &HostPath, id: Id) -> Result<Option<Arrival>, Fault> {
        let object = verify_loose(&self.content(path)?, &id)?;
        let mut arrival = Arrival { files: vec![path.clone()], ..Arrival::default() };
        self.add(&mut arrival, id, &object)?;
        Ok(self.unless_needless(arrival))
    }

    fn pack(&mut self, path: &HostPath) -> Result<Option<Arrival>, Fault> {
        let beside = |kind: &str| HostPath(path.with_extension(kind));
        let mut arrival =
            Arrival { files: vec![path.clone(), beside("idx")], ..Arrival::default() };
        if self.fetch.is_partial && self.node(&beside("promisor")).is_some() {
            arrival.is_promised = true;
            arrival.files.push(beside("promisor"));
        }
        let pack =
            Pack::open(self.content(path)?, self.content(&beside("idx"))?, self.fetch.hash_bytes);
        let pack = pack.ok_or(Fault::Malformed("its index is not in version 2"))?;
        pack.verify(|id, object| self.add(&mut arrival, id, object))?;
        Ok(self.unless_needless(arrival))
    }

    fn lfs(&mut self, path: &HostPath, name: &[u8]) -> Result<Option<Arrival>, Fault> {
        let digest = digest_of(&mut self.content(path)?.reader(0), SHA256_BYTES)?;
        if parse_name(name, SHA256_BYTES) != Some(digest) {
            return Err(Fault::WrongHash);
        }
        Ok(Some(Arrival { files: vec![path.clone()], ..Arrival::default() }))
    }

    fn add(&self, arrival: &mut Arrival, id: Id, object: &Object) -> Result<(), Fault> {
        if !self.fetch.host().contains(&id) {
            arrival.links.extend(object.links(&id)?);
            arrival.objects.push((id, object.kind));
        }
        Ok(())
    }

    /// A guest's `git gc` makes a pack of what the host has already.
    fn unless_needless(&self, arrival: Arrival) -> Option<Arrival> {
        (!arrival.objects.is_empty() || !self.fetch.survives).then_some(arrival)
    }
}
