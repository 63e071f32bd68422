//! One object: its name, its loose form, and the objects that it refers to.

use std::collections::HashSet;
use std::io::{self, BufRead, BufReader, Read, Write};

use aws_lc_rs::digest;
use flate2::Compression;
use flate2::bufread::ZlibDecoder;
use flate2::write::ZlibEncoder;

use super::Fault;
use crate::content::Content;

/// The largest object that is held in memory. Git stores no larger one as a delta unless told to,
/// and a blob of any size is hashed as it is read.
pub(super) const MAX_OBJECT_BYTES: u64 = 512 << 20;

pub type Id = Vec<u8>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Commit,
    Tree,
    Blob,
    Tag,
}

#[derive(Clone)]
pub struct Object {
    pub kind: Kind,
    pub data: Vec<u8>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Link {
    pub id: Id,
    pub kind: Kind,
    /// The commit whose parent it is.
    pub child: Option<Id>,
}

impl Kind {
    fn name(self) -> &'static str {
        match self {
            Self::Commit => "commit",
            Self::Tree => "tree",
            Self::Blob => "blob",
            Self::Tag => "tag",
        }
    }

    fn named(name: &[u8]) -> Option<Self> {
        [Self::Commit, Self::Tree, Self::Blob, Self::Tag]
            .into_iter()
            .find(|kind| kind.name().as_bytes() == name)
    }

    fn header(self, size: u64) -> String {
        format!("{} {size}\0", self.name())
    }
}

pub fn parse_id(text: &[u8], hash_bytes: usize) -> Option<Id> {
    hex::decode(text).ok().filter(|id| id.len() == hash_bytes)
}

/// Git knows this one without having it.
pub fn empty_tree(hash_bytes: usize) -> Id {
    hash(Kind::Tree, 0, &mut io::empty(), hash_bytes).unwrap_or_default()
}

/// The hash of all that `input` gives. As in git, SHA-1 refuses a known kind of collision.
pub fn digest_of(input: &mut impl BufRead, hash_bytes: usize) -> Result<Id, Fault> {
    let mut sha1 = sha1dc::Hasher::new();
    let mut sha256 = (hash_bytes == 32).then(|| digest::Context::new(&digest::SHA256));
    loop {
        let chunk = input.fill_buf()?;
        let length = chunk.len();
        match &mut sha256 {
            Some(sha256) => sha256.update(chunk),
            None => sha1.update(chunk),
        }
        if length == 0 {
            break;
        }
        input.consume(length);
    }
    match sha256 {
        Some(sha256) => Ok(sha256.finish().as_ref().to_vec()),
        None => Ok(sha1.finalize().map_err(|_| Fault::WrongHash)?.as_ref().to_vec()),
    }
}

/// The name of the object whose data `input` gives, which must be exactly `size` bytes.
pub(super) fn hash(
    kind: Kind,
    size: u64,
    input: &mut impl BufRead,
    hash_bytes: usize,
) -> Result<Id, Fault> {
    let mut data = input.take(size);
    let id = digest_of(&mut kind.header(size).as_bytes().chain(&mut data), hash_bytes)?;
    if data.limit() > 0 || !input.fill_buf()?.is_empty() {
        return Err(Fault::Malformed("an object has another size than it says"));
    }
    Ok(id)
}

pub(super) fn read_exactly(input: &mut impl Read, size: u64) -> Result<Vec<u8>, Fault> {
    if size > MAX_OBJECT_BYTES {
        return Err(Fault::TooLarge);
    }
    let mut data = Vec::new();
    if input.take(size + 1).read_to_end(&mut data)? as u64 != size {
        return Err(Fault::Malformed("an object has another size than it says"));
    }
    Ok(data)
}

fn read_header(input: &mut impl BufRead) -> Result<(Kind, u64), Fault> {
    let mut header = Vec::new();
    input.take(32).read_until(0, &mut header)?;
    let parse = || {
        let (kind, size) = str::from_utf8(&header).ok()?.strip_suffix('\0')?.split_once(' ')?;
        let (kind, size) = (Kind::named(kind.as_bytes())?, size.parse().ok()?);
        (kind.header(size).as_bytes() == header).then_some((kind, size))
    };
    parse().ok_or(Fault::Malformed("it has no header"))
}

pub(super) fn read_loose(content: &Content<'_>) -> Result<Object, Fault> {
    let mut input = BufReader::new(ZlibDecoder::new(content.reader(0)));
    let (kind, size) = read_header(&mut input)?;
    Ok(Object { kind, data: read_exactly(&mut input, size)? })
}

/// Checks that a loose object is what its name says. A blob is returned without its data.
pub fn verify_loose(content: &Content<'_>, id: &[u8]) -> Result<Object, Fault> {
    let mut input = BufReader::new(ZlibDecoder::new(content.reader(0)));
    let (kind, size) = read_header(&mut input)?;
    let mut data = Vec::new();
    let found = if kind == Kind::Blob {
        hash(kind, size, &mut input, id.len())?
    } else {
        data = read_exactly(&mut input, size)?;
        hash(kind, size, &mut &data[..], id.len())?
    };
    if found != id {
        return Err(Fault::WrongHash);
    }
    if input.get_ref().total_in() != content.size() {
        return Err(Fault::Malformed("it has bytes after its end"));
    }
    Ok(Object { kind, data })
}

impl Object {
    pub fn to_loose(&self) -> io::Result<Vec<u8>> {
        let mut out = ZlibEncoder::new(Vec::new(), Compression::fast());
        out.write_all(self.kind.header(self.data.len() as u64).as_bytes())?;
        out.write_all(&self.data)?;
        out.finish()
    }

    /// The objects that this one, whose name is `id`, needs.
    pub fn links(&self, id: &[u8]) -> Result<Vec<Link>, Fault> {
        match self.kind {
            Kind::Blob => Ok(Vec::new()),
            Kind::Commit => commit_links(&self.data, id)
                .ok_or(Fault::Malformed("a commit lacks one of its headers")),
            Kind::Tag => tag_link(&self.data, id.len())
                .map(|link| vec![link])
                .ok_or(Fault::Malformed("a tag names no object")),
            Kind::Tree => tree_links(&self.data, id.len()),
        }
    }
}

fn commit_links(data: &[u8], id: &[u8]) -> Option<Vec<Link>> {
    let mut lines = data.split(|&byte| byte == b'\n').peekable();
    let tree = parse_id(lines.next()?.strip_prefix(b"tree ")?, id.len())?;
    let mut links = vec![Link { id: tree, kind: Kind::Tree, child: None }];
    while let Some(line) = lines.next_if(|line| line.starts_with(b"parent ")) {
        let parent = parse_id(line.strip_prefix(b"parent ")?, id.len())?;
        links.push(Link { id: parent, kind: Kind::Commit, child: Some(id.to_vec()) });
    }
    (lines.next()?.starts_with(b"author ") && lines.next()?.starts_with(b"committer "))
        .then_some(links)
}

fn tag_link(data: &[u8], hash_bytes: usize) -> Option<Link> {
    let mut lines = data.split(|&byte| byte == b'\n');
    let id = parse_id(lines.next()?.strip_prefix(b"object ")?, hash_bytes)?;
    Some(Link { id, kind: Kind::named(lines.next()?.strip_prefix(b"type ")?)?, child: None })
}

/// Git's commands disagree about a tree whose names repeat or are out of order.
fn tree_links(mut data: &[u8], hash_bytes: usize) -> Result<Vec<Link>, Fault> {
    let mut links = Vec::new();
    let mut names = HashSet::new();
    let mut previous = Vec::new();
    while !data.is_empty() {
        let (mode, name, id) =
            tree_entry(&mut data, hash_bytes).ok_or(Fault::Malformed("a tree is cut short"))?;
        let kind = match mode & 0o170_000 {
            0o040_000 => Some(Kind::Tree),
            0o100_000 | 0o120_000 => Some(Kind::Blob),
            // A submodule's commit is in another repository.
            0o160_000 => None,
            _ => return Err(Fault::Malformed("a tree has an entry of no known type")),
        };
        if matches!(name, b"" | b"." | b"..")
            || name.eq_ignore_ascii_case(b".git")
            || name.contains(&b'/')
        {
            return Err(Fault::Malformed("a tree has a name that leads out of the work tree"));
        }
        let key = [name, if kind == Some(Kind::Tree) { b"/" } else { b"" }].concat();
        if key <= previous || !names.insert(name) {
            return Err(Fault::Malformed("a tree repeats a name, or has names out of order"));
        }
        previous = key;
        links.extend(kind.map(|kind| Link { id: id.to_vec(), kind, child: None }));
    }
    Ok(links)
}

fn tree_entry<'a>(data: &mut &'a [u8], hash_bytes: usize) -> Option<(u32, &'a [u8], &'a [u8])> {
    let mut until = |end: u8| {
        let length = data.iter().position(|&byte| byte == end)?;
        Some(&data.split_off(..=length)?[..length])
    };
    let mode = until(b' ').filter(|mode| mode.iter().all(u8::is_ascii_digit))?;
    let mode = u32::from_str_radix(str::from_utf8(mode).ok()?, 8).ok()?;
    Some((mode, until(0)?, data.split_off(..hash_bytes)?))
}
