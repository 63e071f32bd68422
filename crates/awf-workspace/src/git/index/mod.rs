//! Git's index file, in versions 2 to 4.

mod marks;
mod split;
mod stat_data;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use aws_lc_rs::digest;

use split::Link;
pub(crate) use stat_data::StatData;

use super::config;
use crate::node::Stamp;
use crate::path::from_bytes;

const STAT_BYTES: usize = 40;
const NAME_LENGTH: u16 = 0x0fff;
const STAGE: u16 = 0x3000;
const EXTENDED: u16 = 0x4000;
const INTENT_TO_ADD: u16 = 0x2000;
const SUBMODULE: u32 = 0o160_000;
/// Version 4 shares prefixes between paths, so a small file could unfold into a huge one.
const MAX_NAME_BYTES: usize = 512 << 20;

#[derive(Clone, Debug)]
pub(crate) struct Index {
    entries: Vec<Entry>,
    extensions: Vec<([u8; 4], Vec<u8>)>,
    hash_bytes: usize,
    shares_prefixes: bool,
}

#[derive(Clone, Debug)]
struct Entry {
    path: Vec<u8>,
    stat: [u8; STAT_BYTES],
    object: Vec<u8>,
    /// The stage and the assume-unchanged bit.
    flags: u16,
    extended: u16,
}

impl Entry {
    fn word(&self, index: usize) -> u32 {
        u32::from_be_bytes(self.stat.as_chunks().0[index])
    }

    fn key(&self) -> (&[u8], u16) {
        (&self.path, self.flags & STAGE)
    }

    /// Everything but the cached stat data. The seventh word is the mode.
    fn value(&self) -> (&[u8], u32, &[u8], u16, u16) {
        (&self.path, self.word(6), &self.object, self.flags, self.extended)
    }
}

/// The length of an object id in the repository with this settings file.
pub(super) fn hash_bytes(config: &[u8]) -> usize {
    let settings = config::parse(config).unwrap_or_default();
    let format = settings.iter().rfind(|setting| setting.key.is("extensions", "objectformat"));
    if format.is_some_and(|setting| setting.text() == b"sha256") { 32 } else { 20 }
}

impl Index {
    pub fn parse(bytes: &[u8], hash_bytes: usize) -> Option<Self> {
        let mut input = bytes.get(..bytes.len().checked_sub(hash_bytes)?)?.strip_prefix(b"DIRC")?;
        let version = u32::from_be_bytes(take(&mut input)?);
        let count = u32::from_be_bytes(take(&mut input)?);
        (2..=4).contains(&version).then_some(())?;
        let (mut entries, mut name_bytes) = (Vec::<Entry>::new(), 0);
        for _ in 0..count {
            let previous =
                (version == 4).then(|| entries.last().map_or(&[][..], |entry| &entry.path));
            let entry = parse_entry(&mut input, hash_bytes, previous)?;
            name_bytes =
                Some(name_bytes + entry.path.len()).filter(|&total| total < MAX_NAME_BYTES)?;
            entries.push(entry);
        }
        let mut extensions = Vec::new();
        while !input.is_empty() {
            let signature = take(&mut input)?;
            let length = u32::from_be_bytes(take(&mut input)?).try_into().ok()?;
            extensions.push((signature, input.split_off(..length)?.to_vec()));
        }
        Some(Self { entries, extensions, hash_bytes, shares_prefixes: version == 4 })
    }

    /// Like [`Self::parse`], with the shared part of a split index taken in.
    pub fn parse_whole(
        bytes: &[u8],
        hash_bytes: usize,
        read_beside: impl FnOnce(&str) -> Option<Vec<u8>>,
    ) -> Option<Self> {
        Self::parse(bytes, hash_bytes)?.joined(read_beside)
    }

    /// The index in one piece. `read_beside` gives a file of its git directory by name.
    pub fn joined(mut self, read_beside: impl FnOnce(&str) -> Option<Vec<u8>>) -> Option<Self> {
        if let Some(name) = self.shared_file() {
            let Self { entries: shared, shares_prefixes, .. } =
                Self::parse(&read_beside(&name)?, self.hash_bytes)?;
            self.shares_prefixes |= shares_prefixes;
            let link = Link::parse(&self.extension(b"link")?[self.hash_bytes..], shared.len())?;
            let (mut own, mut kept) = (self.entries.into_iter(), Vec::new());
            for (position, mut entry) in shared.into_iter().enumerate() {
                if link.replaced[position] {
                    entry = Entry { path: entry.path, ..own.next()? };
                }
                kept.extend((!link.deleted[position]).then_some(entry));
            }
            let keyed = |entry: Entry| ((entry.path.clone(), entry.flags & STAGE), entry);
            let mut all = BTreeMap::new();
            all.extend(kept.into_iter().chain(own).map(keyed));
            self.entries = all.into_values().collect();
        }
        self.extensions.retain(|(name, _)| name != b"link");
        Some(self)
    }

    /// The name of the file that holds most of the entries of a split index.
    pub fn shared_file(&self) -> Option<String> {
        let hash = self.extension(b"link")?.get(..self.hash_bytes)?;
        hash.iter().any(|&byte| byte != 0).then(|| format!("sharedindex.{}", hex::encode(hash)))
    }

    /// Encodes the index without its optional extensions, which are caches.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.encode(|name| name[0].is_ascii_lowercase())
    }

    /// Keeps the cached tree and the record of resolved conflicts, for an index that is trusted.
    pub fn to_bytes_with_tree(&self) -> Vec<u8> {
        self.encode(|name| name[0].is_ascii_lowercase() || matches!(name, b"TREE" | b"REUC"))
    }

    fn encode(&self, is_kept: impl Fn(&[u8; 4]) -> bool) -> Vec<u8> {
        let length = |length: usize| u32::try_from(length).unwrap_or(u32::MAX).to_be_bytes();
        let has_extended = self.entries.iter().any(|entry| entry.extended != 0);
        let version = if self.shares_prefixes { 4 } else { 2 + usize::from(has_extended) };
        let mut previous = &[][..];
        let mut out = [*b"DIRC", length(version), length(self.entries.len())].concat();
        for entry in &self.entries {
            let start = out.len();
            let name_length = u16::try_from(entry.path.len()).unwrap_or(u16::MAX).min(NAME_LENGTH);
            let extended = if entry.extended == 0 { 0 } else { EXTENDED };
            out.extend(entry.stat);
            out.extend(&entry.object);
            out.extend((entry.flags | extended | name_length).to_be_bytes());
            if extended != 0 {
                out.extend(entry.extended.to_be_bytes());
            }
            if self.shares_prefixes {
                let shared = previous.iter().zip(&entry.path).take_while(|(a, b)| a == b).count();
                put_offset_number(&mut out, previous.len() - shared);
                out.extend(&entry.path[shared..]);
                out.push(0);
                previous = &entry.path;
            } else {
                out.extend(&entry.path);
                out.resize(start + (out.len() - start + 1).next_multiple_of(8), 0);
            }
        }
        for (signature, data) in self.extensions.iter().filter(|(name, _)| is_kept(name)) {
            out.extend([&signature[..], &length(data.len()), data].concat());
        }
        let algorithm =
            if self.hash_bytes == 32 { &digest::SHA256 } else { &digest::SHA1_FOR_LEGACY_USE_ONLY };
        out.extend(digest::digest(algorithm, &out).as_ref());
        out
    }

    fn extension(&self, signature: &[u8; 4]) -> Option<&[u8]> {
        self.extensions.iter().find(|(name, _)| name == signature).map(|(_, data)| data.as_slice())
    }

    pub fn is_split(&self) -> bool {
        self.extension(b"link").is_some()
    }

    /// Whether it has a table that lets git read entries from other offsets than we did.
    pub fn has_offset_table(&self) -> bool {
        self.extension(b"IEOT").or(self.extension(b"EOIE")).is_some()
    }

    /// Whether git will read `encoded`, which [`Self::to_bytes`] made, just as we read it. Git looks
    /// for a table of offsets at a fixed distance from the end, even inside an entry or an extension.
    pub fn is_plain(&self, encoded: &[u8]) -> bool {
        let body = &encoded[..encoded.len() - self.hash_bytes];
        let signs = [24, 36].map(|size: u8| [b'E', b'O', b'I', b'E', 0, 0, 0, size]);
        let is_at_end = |sign: &[u8; 8]| {
            body.len()
                .checked_sub(8 + usize::from(sign[7]))
                .is_some_and(|at| body[at..].starts_with(sign))
        };
        let mut required = self.extensions.iter().filter(|(name, _)| name[0].is_ascii_lowercase());
        required.all(|(name, data)| name == b"sdir" && data.is_empty())
            && !signs.iter().any(is_at_end)
            && self.entries.is_sorted_by(|one, other| one.key() < other.key())
    }

    /// Whether checking it out writes only inside the work tree. Git checks paths as they enter
    /// the index, not as it reads them back.
    pub fn stays_in_work_tree(&self) -> bool {
        self.entries.iter().all(|entry| {
            let path = entry.path.strip_suffix(b"/").unwrap_or(&entry.path);
            let is_bad = |name: &[u8]| {
                matches!(name, b"" | b"." | b"..") || name.eq_ignore_ascii_case(b".git")
            };
            (entry.path.is_empty() && self.is_split())
                || !path.split(|&byte| byte == b'/').any(is_bad)
        })
    }

    pub fn same_value(&self, other: &Self) -> bool {
        self.entries.iter().map(Entry::value).eq(other.entries.iter().map(Entry::value))
    }

    /// The paths that the two stage differently.
    pub fn differences<'a>(&'a self, other: &'a Self) -> BTreeSet<&'a Path> {
        let [ours, theirs] = [self, other].map(|index| {
            let staged = |entry: &'a Entry| (&entry.path, entry.word(6), &entry.object);
            index.entries.iter().map(staged).collect::<BTreeSet<_>>()
        });
        ours.symmetric_difference(&theirs).map(|(path, ..)| from_bytes(path)).collect()
    }

    /// Whether it has a file at this path, or any below it.
    pub fn has_at_or_below(&self, path: &Path) -> bool {
        let path = crate::path::bytes(path);
        let first_from = |name: &[u8]| {
            self.entries.get(self.entries.partition_point(|entry| entry.path[..] < *name))
        };
        let directory = [path, b"/"].concat();
        first_from(path).is_some_and(|entry| entry.path == path)
            || first_from(&directory).is_some_and(|entry| entry.path.starts_with(&directory))
    }

    /// The objects that it stages and `other` does not. A submodule's commit is in another
    /// repository, and a file that is only meant to be added has no object yet.
    pub fn objects_beyond<'a>(&'a self, other: Option<&'a Self>) -> impl Iterator<Item = &'a [u8]> {
        let is_new = move |entry: &&Entry| {
            other
                .and_then(|other| other.twin_of(entry))
                .is_none_or(|twin| twin.object != entry.object)
        };
        let has_object =
            |entry: &&Entry| entry.word(6) != SUBMODULE && entry.extended & INTENT_TO_ADD == 0;
        self.entries.iter().filter(has_object).filter(is_new).map(|entry| &entry.object[..])
    }

    /// The entry with the same path and stage.
    fn twin_of(&self, entry: &Entry) -> Option<&Entry> {
        let position = self.entries.binary_search_by(|other| other.key().cmp(&entry.key()));
        Some(&self.entries[position.ok()?])
    }

    /// `host` with the entries that differ between `base` and `guest`, and whether the host
    /// changed any of those differently.
    pub fn merge(base: &Self, host: &Self, guest: &Self) -> (Self, bool) {
        let [base_paths, host_paths, guest_paths] = [base, host, guest].map(Self::by_path);
        let same = |one: &[Entry], other: &[Entry]| {
            one.iter().map(Entry::value).eq(other.iter().map(Entry::value))
        };
        let (mut entries, mut conflict) = (Vec::new(), false);
        for path in host_paths.keys().chain(guest_paths.keys()).collect::<BTreeSet<_>>() {
            let [base, host, guest] = [&base_paths, &host_paths, &guest_paths]
                .map(|paths| paths.get(path).copied().unwrap_or_default());
            let takes_guest = !same(guest, base) && !same(guest, host);
            conflict |= takes_guest && !same(host, base);
            entries.extend_from_slice(if takes_guest { guest } else { host });
        }
        let shares_prefixes = host.shares_prefixes || guest.shares_prefixes;
        (Self { entries, extensions: guest.extensions.clone(), shares_prefixes, ..*host }, conflict)
    }

    /// The object that holds the file's contents, if git last saw the file with this stamp.
    pub fn object_of(&self, path: &[u8], stamp: &Stamp) -> Option<&[u8]> {
        let position = self.entries.binary_search_by(|entry| entry.path[..].cmp(path)).ok()?;
        let entry = Some(&self.entries[position]).filter(|entry| entry.flags & STAGE == 0)?;
        let mtime = stamp.attributes.mtime;
        let current = i64::from(entry.word(2)) == mtime.seconds
            && [0, mtime.nanos].contains(&entry.word(3))
            && u64::from(entry.word(9)) == stamp.size;
        current.then_some(&entry.object)
    }

    fn by_path(&self) -> BTreeMap<&[u8], &[Entry]> {
        let stages = self.entries.chunk_by(|one, other| one.path == other.path);
        stages.map(|stages| (&stages[0].path[..], stages)).collect()
    }
}

/// `previous` is the last entry's path in version 4, and `None` in earlier versions.
fn parse_entry(input: &mut &[u8], hash_bytes: usize, previous: Option<&[u8]>) -> Option<Entry> {
    let available = input.len();
    let stat = take(input)?;
    let object = input.split_off(..hash_bytes)?.to_vec();
    let flags = u16::from_be_bytes(take(input)?);
    let extended = if flags & EXTENDED == 0 { 0 } else { u16::from_be_bytes(take(input)?) };
    let mut path = match previous {
        Some(previous) => {
            previous[..previous.len().checked_sub(offset_number(input)?.try_into().ok()?)?].to_vec()
        }
        None => Vec::new(),
    };
    let end = input.iter().position(|&byte| byte == 0)?;
    path.extend(&input.split_off(..=end)?[..end]);
    if previous.is_none() {
        let used = available - input.len();
        input.split_off(..used.next_multiple_of(8) - used)?;
    }
    let entry = Entry { path, stat, object, flags: flags & !(NAME_LENGTH | EXTENDED), extended };
    (entry.path.len().min(NAME_LENGTH.into()) == usize::from(flags & NAME_LENGTH)).then_some(entry)
}

pub(super) fn take<const N: usize>(input: &mut &[u8]) -> Option<[u8; N]> {
    input.split_off(..N)?.try_into().ok()
}

/// The variable-length number that packs and version 4 indexes use.
pub(super) fn offset_number(input: &mut &[u8]) -> Option<u64> {
    let mut number = 0u64;
    loop {
        let [byte] = take(input)?;
        number = number.checked_mul(128)? + u64::from(byte & 0x7f);
        if byte & 0x80 == 0 {
            return Some(number);
        }
        number = number.checked_add(1)?;
    }
}

pub(super) fn put_offset_number(out: &mut Vec<u8>, mut number: usize) {
    let low = |number: usize| number.to_le_bytes()[0] & 0x7f;
    let start = out.len();
    out.push(low(number));
    while number > 0x7f {
        number = (number >> 7) - 1;
        out.insert(start, 0x80 | low(number));
    }
}
