//! Looks refs up in a stack of reftables.
//!
//! Git finds a ref through a table's index and restart points, and this reads the records in a
//! row. So a table is refused unless both ways lead to the same records.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::index::offset_number;
use crate::path::from_bytes;

/// The directory of a git directory's stack, and the file there that lists its tables.
pub(super) const DIRECTORY: &str = "reftable";
pub(super) const LIST: &str = "tables.list";

const REFS: u8 = b'r';
const INDEX: u8 = b'i';
/// After a copy of the header: the positions of five sections, and a checksum.
const FOOTER_BYTES: usize = 5 * 8 + 4;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Value {
    Object(Vec<u8>),
    Symbolic(Vec<u8>),
}

/// The names of some refs, with the value of each that exists.
pub(super) type Values<'a> = BTreeMap<&'a [u8], Option<Value>>;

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

/// The values of these refs in the stack whose files `read` gives by name.
pub(super) fn look_up<'a>(
    names: impl IntoIterator<Item = &'a [u8]>,
    read: impl Fn(&Path) -> Option<Vec<u8>>,
) -> Option<Values<'a>> {
    let mut values = names.into_iter().map(|name| (name, None)).collect();
    for table in tables(&read(LIST.as_ref())?)? {
        read_table(&read(table)?, &mut values)?;
    }
    Some(values)
}

fn read_table(file: &[u8], values: &mut Values<'_>) -> Option<()> {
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
            let value = read_value(value_type, input, hash_bytes)?;
            if let Some(wanted) = values.get_mut(name) {
                *wanted = value;
            }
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
        (name.get(kept..)? < suffix && !suffix.contains(&0) && (kept == 0 || !is_restart))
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
        read_table(&[file, footer].concat(), &mut Values::new()).is_some()
    }

    #[test]
    fn an_index_has_whole_levels() {
        assert!(is_read(&[], 0) && is_read(&[0, 1], 2) && is_read(&[0, 1, 2, 3], 4));
        assert!(!is_read(&[0], 1) && !is_read(&[0, 1, 2], 3));
    }
}
