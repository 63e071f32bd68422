//! A pack and its index, in version 2.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::{self, BufReader, Read};
use std::rc::Rc;

use flate2::CrcReader;
use flate2::bufread::ZlibDecoder;

use super::Fault;
use super::object::{Kind, MAX_OBJECT_BYTES, Object, digest_of, hash, read_exactly};
use crate::content::Content;
use crate::git::index::{offset_number, take};

const INDEX_HEADER: &[u8] = b"\xfftOc\0\0\0\x02";
const IDS_AT: u64 = 8 + 256 * 4;
const PACK_HEADER_BYTES: u64 = 12;
/// Git's own limit.
const MAX_DELTA_CHAIN: usize = 4095;
const MAX_CACHE_BYTES: usize = 96 << 20;
/// A larger blob is hashed without being held, unless a delta needs it.
const MAX_HELD_BLOB_BYTES: u64 = 16 << 20;
/// Checking one pack unfolds at most this much.
const MAX_UNFOLDED_BYTES: u64 = 256 << 30;

const CUT_SHORT: Fault = Fault::Malformed("the pack or its index is cut short");

pub struct Pack<'a> {
    data: Content<'a>,
    index: Content<'a>,
    hash_bytes: usize,
    /// For each first byte, how many ids start with that one or a lower one.
    fanout: Vec<u64>,
    cache: RefCell<Cache>,
}

/// Objects that were read lately, by offset, since deltas tend to lie near their bases.
#[derive(Default)]
struct Cache {
    objects: HashMap<u64, Rc<Object>>,
    bytes: usize,
    unfolded: u64,
}

struct Entry {
    form: Form,
    size: u64,
    data_at: u64,
}

enum Form {
    Whole(Kind),
    /// With the offset of its base.
    Delta(u64),
}

impl<'a> Pack<'a> {
    pub fn open(data: Content<'a>, index: Content<'a>, hash_bytes: usize) -> Option<Self> {
        let head = read(&index, 0, IDS_AT).ok()?;
        let fanout: Vec<_> = head.strip_prefix(INDEX_HEADER)?.chunks(4).map(number).collect();
        let is_whole = fanout.is_sorted() && fanout[255] * (hash_bytes as u64 + 8) < index.size();
        is_whole.then(|| Self { data, index, hash_bytes, fanout, cache: RefCell::default() })
    }

    fn count(&self) -> u64 {
        self.fanout[255]
    }

    fn id(&self, position: u64) -> Result<Vec<u8>, Fault> {
        let length = self.hash_bytes as u64;
        read(&self.index, IDS_AT + position * length, length)
    }

    /// The positions of the ids that start with this byte.
    fn bucket(&self, first: u8) -> std::ops::Range<u64> {
        let first = usize::from(first);
        first.checked_sub(1).map_or(0, |before| self.fanout[before])..self.fanout[first]
    }

    /// The offset of an object.
    pub fn find(&self, id: &[u8]) -> Option<u64> {
        let mut range = self.bucket(id[0]);
        while !range.is_empty() {
            let middle = range.start.midpoint(range.end);
            match self.id(middle).ok()?[..].cmp(id) {
                std::cmp::Ordering::Less => range.start = middle + 1,
                std::cmp::Ordering::Greater => range.end = middle,
                std::cmp::Ordering::Equal => return self.offset(middle).ok(),
            }
        }
        None
    }

    fn checksums_at(&self) -> u64 {
        IDS_AT + self.count() * self.hash_bytes as u64
    }

    fn offset(&self, position: u64) -> Result<u64, Fault> {
        let offsets = self.checksums_at() + self.count() * 4;
        match number(&read(&self.index, offsets + position * 4, 4)?) {
            small @ ..0x8000_0000 => Ok(small),
            large => Ok(number(&read(
                &self.index,
                offsets + self.count() * 4 + (large - 0x8000_0000) * 8,
                8,
            )?)),
        }
    }

    fn entry(&self, offset: u64) -> Result<Entry, Fault> {
        let head = read(&self.data, offset, self.data.size().saturating_sub(offset).min(64))?;
        let mut input = &head[..];
        let mut parse = || {
            let [first] = take(&mut input)?;
            let high = if first & 0x80 == 0 { 0 } else { size_number(&mut input)? };
            let form = match first >> 4 & 7 {
                1 => Form::Whole(Kind::Commit),
                2 => Form::Whole(Kind::Tree),
                3 => Form::Whole(Kind::Blob),
                4 => Form::Whole(Kind::Tag),
                6 => Form::Delta(offset.checked_sub(offset_number(&mut input)?)?),
                7 => Form::Delta(self.find(input.split_off(..self.hash_bytes)?)?),
                _ => return None,
            };
            Some((form, high.checked_mul(16)? + u64::from(first & 0x0f)))
        };
        let (form, size) = parse().ok_or(Fault::Malformed("an object has no type, or no base"))?;
        Ok(Entry { form, size, data_at: offset + (head.len() - input.len()) as u64 })
    }

    /// An entry's own bytes, and the offset after them.
    fn inflate(&self, entry: &Entry) -> Result<(Vec<u8>, u64), Fault> {
        let mut input = ZlibDecoder::new(self.data.reader(entry.data_at));
        let data = read_exactly(&mut input, entry.size)?;
        Ok((data, entry.data_at + input.total_in()))
    }

    pub fn read(&self, offset: u64) -> Result<Object, Fault> {
        self.unpack(offset).map(Rc::unwrap_or_clone)
    }

    fn unpack(&self, mut offset: u64) -> Result<Rc<Object>, Fault> {
        let mut deltas = Vec::new();
        let mut object = loop {
            if let Some(object) = self.cache.borrow().objects.get(&offset) {
                break object.clone();
            }
            let entry = self.entry(offset)?;
            match entry.form {
                Form::Whole(kind) => {
                    break self.remember(offset, Object { kind, data: self.inflate(&entry)?.0 })?;
                }
                Form::Delta(_) if deltas.len() == MAX_DELTA_CHAIN => {
                    return Err(Fault::Malformed("a chain of deltas has no end"));
                }
                Form::Delta(base) => {
                    deltas.push((offset, entry));
                    offset = base;
                }
            }
        };
        for (offset, entry) in deltas.into_iter().rev() {
            object = self.remember(offset, patch(&object, &self.inflate(&entry)?.0)?)?;
        }
        Ok(object)
    }

    fn remember(&self, offset: u64, object: Object) -> Result<Rc<Object>, Fault> {
        let cache = &mut *self.cache.borrow_mut();
        cache.unfolded += object.data.len() as u64;
        if cache.unfolded > MAX_UNFOLDED_BYTES {
            return Err(Fault::TooLarge);
        }
        if cache.bytes > MAX_CACHE_BYTES {
            cache.objects.clear();
            cache.bytes = 0;
        }
        cache.bytes += object.data.len() + size_of::<Object>();
        let object = Rc::new(object);
        cache.objects.insert(offset, object.clone());
        Ok(object)
    }

    /// Checks that the index lists just what the pack holds, each object under its true name, and
    /// shows each to `visit`. A large blob comes without its data.
    pub fn verify(
        &self,
        mut visit: impl FnMut(Vec<u8>, &Object) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let end = self.verify_frame()?;
        let mut order = Vec::new();
        let mut previous = Vec::new();
        for position in 0..self.count() {
            let id = self.id(position)?;
            if id <= previous || !self.bucket(id[0]).contains(&position) {
                return Err(Fault::Malformed("its index is out of order"));
            }
            previous = id;
            order.push((self.offset(position)?, position));
        }
        order.sort_unstable();
        let mut next = PACK_HEADER_BYTES;
        for &(offset, position) in &order {
            let entry = self.entry(offset)?;
            let is_listed = |base| order.binary_search_by_key(&base, |(offset, _)| *offset).is_ok();
            if offset != next || matches!(entry.form, Form::Delta(base) if !is_listed(base)) {
                return Err(Fault::Malformed("it holds something that its index does not list"));
            }
            let (id, object);
            (id, object, next) = self.hash_entry(offset, &entry)?;
            let mut stored = CrcReader::new(self.data.reader(offset).take(next - offset));
            io::copy(&mut stored, &mut io::sink())?;
            let checksum = number(&read(&self.index, self.checksums_at() + position * 4, 4)?);
            if id != self.id(position)? || u64::from(stored.crc().sum()) != checksum {
                return Err(Fault::WrongHash);
            }
            visit(id, &object)?;
        }
        if next == end {
            Ok(())
        } else {
            Err(Fault::Malformed("it holds something that its index does not list"))
        }
    }

    /// Checks the header and both files' checksums, and returns where the objects end.
    fn verify_frame(&self) -> Result<u64, Fault> {
        let length = self.hash_bytes as u64;
        let header = read(&self.data, 0, PACK_HEADER_BYTES)?;
        if header.strip_prefix(b"PACK\0\0\0\x02").map(number) != Some(self.count()) {
            return Err(Fault::Malformed("the pack has another header than its index"));
        }
        let end = self.data.size().checked_sub(length).ok_or(CUT_SHORT)?;
        let index_end = self.index.size() - length;
        let digest = |content: &Content<'_>, end| {
            digest_of(&mut content.reader(0).take(end), self.hash_bytes)
        };
        let name = digest(&self.data, end)?;
        let is_sound = read(&self.data, end, length)? == name
            && read(&self.index, index_end - length, length)? == name
            && read(&self.index, index_end, length)? == digest(&self.index, index_end)?;
        if is_sound { Ok(end) } else { Err(Fault::WrongHash) }
    }

    /// The entry's true name, its object, and the offset after it.
    fn hash_entry(&self, offset: u64, entry: &Entry) -> Result<(Vec<u8>, Rc<Object>, u64), Fault> {
        if matches!(entry.form, Form::Whole(Kind::Blob)) && entry.size > MAX_HELD_BLOB_BYTES {
            let mut input = BufReader::new(ZlibDecoder::new(self.data.reader(entry.data_at)));
            let id = hash(Kind::Blob, entry.size, &mut input, self.hash_bytes)?;
            let object = Rc::new(Object { kind: Kind::Blob, data: Vec::new() });
            return Ok((id, object, entry.data_at + input.get_ref().total_in()));
        }
        let (data, next) = self.inflate(entry)?;
        let object = match entry.form {
            Form::Whole(kind) => Object { kind, data },
            Form::Delta(base) => patch(&*self.unpack(base)?, &data)?,
        };
        let id =
            hash(object.kind, object.data.len() as u64, &mut &object.data[..], self.hash_bytes)?;
        Ok((id, self.remember(offset, object)?, next))
    }
}

fn patch<'a>(base: &'a Object, mut delta: &'a [u8]) -> Result<Object, Fault> {
    const BAD_DELTA: Fault = Fault::Malformed("a delta does not fit its base");
    if size_number(&mut delta) != Some(base.data.len() as u64) {
        return Err(BAD_DELTA);
    }
    let size = size_number(&mut delta).ok_or(BAD_DELTA)?;
    if size > MAX_OBJECT_BYTES {
        return Err(Fault::TooLarge);
    }
    let mut data = Vec::new();
    while !delta.is_empty() && data.len() as u64 <= size {
        data.extend(next_piece(&base.data, &mut delta).ok_or(BAD_DELTA)?);
    }
    if data.len() as u64 == size { Ok(Object { kind: base.kind, data }) } else { Err(BAD_DELTA) }
}

/// The bytes that the delta's next command inserts or copies.
fn next_piece<'a>(base: &'a [u8], delta: &mut &'a [u8]) -> Option<&'a [u8]> {
    let [command] = take(delta)?;
    if command & 0x80 == 0 {
        return delta.split_off(..usize::from(command)).filter(|_| command != 0);
    }
    let mut field = |bits: std::ops::Range<u8>| {
        let first = bits.start;
        bits.filter(|bit| command >> bit & 1 == 1).try_fold(0, |number, bit| {
            Some(number | usize::from(take::<1>(delta)?[0]) << (8 * (bit - first)))
        })
    };
    let (from, length) = (field(0..4)?, field(4..7)?);
    base.get(from..from + if length == 0 { 0x10000 } else { length })
}

/// A little-endian number with seven bits to the byte.
fn size_number(input: &mut &[u8]) -> Option<u64> {
    let mut number = 0;
    for shift in (0..56).step_by(7) {
        let [byte] = take(input)?;
        number |= u64::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Some(number);
        }
    }
    None
}

fn number(big_endian: &[u8]) -> u64 {
    big_endian.iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

fn read(content: &Content<'_>, offset: u64, length: u64) -> Result<Vec<u8>, Fault> {
    if offset.checked_add(length).is_none_or(|end| end > content.size()) {
        return Err(CUT_SHORT);
    }
    let mut bytes = Vec::new();
    content.read(offset, length, &mut bytes)?;
    Ok(bytes)
}
