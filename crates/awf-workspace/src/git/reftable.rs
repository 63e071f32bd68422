//! Reads the refs in a stack of reftables, and writes a table.
//!
//! Git finds a ref through a table's index and restart points, and this reads the records in a
//! row. So a table is refused unless both ways lead to the same records.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::index::{offset_number, put_offset_number};
use super::refs::{Name, Refs, Value};
use crate::path::from_bytes;

/// The directory of a git directory's stack, and the file there that lists its tables.
pub(super) const DIRECTORY: &str = "reftable";
pub(super) const LIST: &str = "tables.list";

const REFS: u8 = b'r';
const INDEX: u8 = b'i';
/// After a copy of the header: the positions of five sections, and a checksum.
const FOOTER_BYTES: usize = 5 * 8 + 4;

/// The most that a block can hold. Git also reads a table whose blocks are not padded.
const MAX_BLOCK_BYTES: usize = (1 << 24) - 1;
/// Names share prefixes, so a small table could unfold into a huge one.
const MAX_NAME_BYTES: usize = 1024;

/// The tables in a list, oldest first. `None` if one is elsewhere, or is there twice.
pub(super) fn tables(list: &[u8]) -> Option<Vec<&Path>> {
    let mut seen = BTreeSet::new();
    let names = list.split(|&byte| byte == b'\n').filter(|name| !name.is_empty());
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_.".contains(byte);
    let table = |name| {
        let table = from_bytes(name);
        let is_table = table.extension().is_some_and(|kind| kind == "ref" || kind == "log");
        (is_table && name.iter().all(is_plain) && seen.insert(name)).then_some(table)
    };
    names.map(table).collect()
}

/// The refs in the stack whose files `read` gives by name.
pub(super) fn read(read: impl Fn(&Path) -> Option<Vec<u8>>) -> Option<Refs> {
    let mut refs = Refs::new();
    for table in tables(&read(LIST.as_ref())?)? {
        read_table(&read(table)?, &mut refs)?;
    }
    Some(refs)
}

/// The number of the last update that a table holds.
pub(super) fn last_update(table: &[u8]) -> Option<u64> {
    Some(u64::from_be_bytes(table.get(16..24)?.try_into().ok()?))
}

/// The name and bytes of a table that makes these updates, of which `None` deletes. It has one
/// block and no reflogs. `None` if they do not fit.
pub(super) fn write(
    updates: &BTreeMap<Name, Option<Value>>,
    number: u64,
    hash_bytes: usize,
) -> Option<(String, Vec<u8>)> {
    let (version, hash_name) = if hash_bytes == 32 { (2, &b"s256"[..]) } else { (1, &b""[..]) };
    let three_bytes = |number: usize| number.to_be_bytes()[size_of::<usize>() - 3..].to_vec();
    let mut records = Vec::new();
    for (name, value) in updates {
        let (value_type, data) = match value {
            None => (0, Vec::new()),
            Some(Value::Object(id)) => (1, id.clone()),
            Some(Value::Symbolic(target)) => {
                let mut data = Vec::new();
                put_offset_number(&mut data, target.len());
                (3, [&data[..], target].concat())
            }
            Some(Value::Malformed) => return None,
        };
        // No name shares a prefix with the one before, and each belongs to the table's one update.
        records.push(0);
        put_offset_number(&mut records, name.len() << 3 | value_type);
        records.extend([name, &[0][..], &data].concat());
    }
    let first_record = 24 + hash_name.len() + 4;
    let length =
        Some(first_record + records.len() + 5).filter(|&length| length <= MAX_BLOCK_BYTES)?;
    let updates = [number.to_be_bytes(); 2].concat();
    let header = [&b"REFT"[..], &[version], &three_bytes(length), &updates, hash_name].concat();
    let block =
        [&[REFS][..], &three_bytes(length), &records, &three_bytes(first_record), &[0, 1]].concat();
    let mut footer = [&header[..], &[0; FOOTER_BYTES - 4]].concat();
    let mut checksum = flate2::Crc::new();
    checksum.update(&footer);
    footer.extend(checksum.sum().to_be_bytes());
    let name = format!("{number:#014x}-{number:#014x}-{:08x}.ref", fastrand::u32(..));
    Some((name, [header, block, footer].concat()))
}

pub(super) fn read_table(file: &[u8], refs: &mut Refs) -> Option<()> {
    let (header_bytes, hash_bytes) = match (file.get(..5)?, file.get(24..28)?) {
        (b"REFT\x01", _) => (24, 20),
        (b"REFT\x02", b"sha1") => (28, 20),
        (b"REFT\x02", b"s256") => (28, 32),
        _ => return None,
    };
    let (body, footer) = file.split_at(file.len().checked_sub(header_bytes + FOOTER_BYTES)?);
    let index_at = number(&footer.strip_prefix(body.get(..header_bytes)?)?[..8]);
    let block_size = number(&body[5..8]);

    // The last name and the position of each block, and how many of them the index has listed.
    let (mut blocks, mut listed) = (Vec::<(Vec<u8>, usize)>::new(), 0);
    // Each level of the index lists the whole of the level before it, which ends here.
    let mut level_end = 0;
    let (mut start, mut skipped) = (0, header_bytes);
    while let Some(&kind @ (REFS | INDEX)) = body.get(start + skipped) {
        let length = number(body.get(start + skipped + 1..start + skipped + 4)?);
        let block = body.get(start..start + length)?;
        if kind == INDEX && listed == level_end {
            level_end = blocks.len();
        }
        let mut previous = blocks.last().map(|(last, _)| &last[..]);
        let last = read_block(block, skipped + 4, |name, value_type, input| {
            let number = offset_number(input)?;
            if kind == INDEX {
                let (last, position) = blocks[..level_end].get(listed)?;
                listed += 1;
                return (last == name && *position as u64 == number).then_some(());
            }
            (listed == 0 && previous.take().is_none_or(|previous| previous < name)).then_some(())?;
            match read_value(value_type, input, hash_bytes)? {
                Some(value) => refs.insert(name.to_vec(), value),
                None => refs.remove(name),
            };
            Some(())
        })?;
        blocks.push((last, start));
        (block_size == 0 || length <= block_size).then_some(())?;
        let is_padded = block_size != 0 && body.get(start + length) == Some(&0);
        (start, skipped) = (start + if is_padded { block_size } else { length }, 0);
    }
    // Git starts at the first block that no other lists.
    let top = blocks.get(listed).map_or(0, |(_, position)| *position);
    (listed == level_end && top == index_at).then_some(())
}

/// Has `read_rest` read what follows each name, and returns the last name.
fn read_block(
    block: &[u8],
    first_record: usize,
    mut read_rest: impl FnMut(&[u8], u64, &mut &[u8]) -> Option<()>,
) -> Option<Vec<u8>> {
    let (rest, count) = block.split_last_chunk::<2>()?;
    let (records, restarts) = rest.split_at(rest.len().checked_sub(3 * number(count))?);
    let mut restarts = restarts.chunks(3).map(number).peekable();
    (restarts.peek() == Some(&first_record)).then_some(())?;
    let (mut input, mut name) = (records.get(first_record..)?, Vec::new());
    while !input.is_empty() {
        let is_restart = restarts.next_if_eq(&(records.len() - input.len())).is_some();
        let kept = usize::try_from(offset_number(&mut input)?).ok()?;
        let length_and_type = offset_number(&mut input)?;
        let suffix = input.split_off(..usize::try_from(length_and_type >> 3).ok()?)?;
        (name.get(kept..)? < suffix
            && kept + suffix.len() <= MAX_NAME_BYTES
            && !suffix.contains(&0)
            && (kept == 0 || !is_restart))
            .then_some(())?;
        name.truncate(kept);
        name.extend(suffix);
        read_rest(&name, length_and_type & 7, &mut input)?;
    }
    restarts.next().is_none().then_some(name)
}

/// `Some(None)` for a ref that was deleted.
fn read_value(value_type: u64, input: &mut &[u8], hash_bytes: usize) -> Option<Option<Value>> {
    Some(match value_type {
        0 => None,
        1 => Some(Value::Object(input.split_off(..hash_bytes)?.to_vec())),
        // A tag, then what it names.
        2 => Some(Value::Object(input.split_off(..2 * hash_bytes)?[..hash_bytes].to_vec())),
        3 => {
            let length = usize::try_from(offset_number(input)?).ok()?;
            Some(Value::Symbolic(input.split_off(..length)?.to_vec()))
        }
        _ => return None,
    })
}

fn number(big_endian: &[u8]) -> usize {
    big_endian.iter().fold(0, |number, &byte| number << 8 | usize::from(byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a table is read that has refs `a` and `b` in a block each, and then an index block
    /// for each of the blocks in `listed`.
    fn is_read(listed: &[usize], top: usize) -> bool {
        let header = [&b"REFT\x01"[..], &[0; 19]].concat();
        let (mut file, mut blocks) = (header.clone(), Vec::<(u8, u8)>::new());
        for index in 0..2 + listed.len() {
            let (kind, (name, number)) = match index.checked_sub(2) {
                None => (REFS, (b"ab"[index], 0)),
                Some(entry) => (INDEX, blocks[listed[entry]]),
            };
            let (start, skipped) = if index == 0 { (0, 24) } else { (file.len(), 0) };
            file.extend([
                kind,
                0,
                0,
                skipped + 13,
                0,
                1 << 3,
                name,
                number,
                0,
                0,
                skipped + 4,
                0,
                1,
            ]);
            blocks.push((name, start.try_into().unwrap()));
        }
        let footer = [&header[..], &u64::from(blocks[top].1).to_be_bytes(), &[0; 36]].concat();
        read_table(&[file, footer].concat(), &mut Refs::new()).is_some()
    }

    #[test]
    fn an_index_has_whole_levels() {
        assert!(is_read(&[], 0) && is_read(&[0, 1], 2) && is_read(&[0, 1, 2, 3], 4));
        assert!(!is_read(&[0], 1) && !is_read(&[0, 1, 2], 3));
    }
}
