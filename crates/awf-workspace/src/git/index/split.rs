//! A split index is a list of changes to a `sharedindex` file. Its `link` extension says which.

use super::take;

/// Which of the shared entries are gone, and which the index's first entries stand in for.
pub(super) struct Link {
    pub deleted: Vec<bool>,
    pub replaced: Vec<bool>,
}

impl Link {
    /// Reads what follows the hash in the extension, for a shared index of `entries` entries.
    pub fn parse(mut input: &[u8], entries: usize) -> Option<Self> {
        if input.is_empty() {
            return Some(Self { deleted: vec![false; entries], replaced: vec![false; entries] });
        }
        let (deleted, replaced) = (bitmap(&mut input, entries)?, bitmap(&mut input, entries)?);
        input.is_empty().then_some(Self { deleted, replaced })
    }
}

/// Unfolds an EWAH bitmap, in which no bit past `length` may be set. Each marker word stands for
/// a run of like words, and counts the literal words that follow it.
fn bitmap(input: &mut &[u8], length: usize) -> Option<Vec<bool>> {
    let _bit_count: [u8; 4] = take(input)?;
    let word_count = usize::try_from(u32::from_be_bytes(take(input)?)).ok()?;
    let mut words = input.split_off(..word_count.checked_mul(8)?)?;
    let _last_marker: [u8; 4] = take(input)?;
    let (mut bits, mut position) = (vec![false; length], 0usize);
    while let Some(marker) = take(&mut words).map(u64::from_be_bytes) {
        let end = position.checked_add(usize::try_from((marker >> 1 & 0xffff_ffff) * 64).ok()?)?;
        if marker & 1 == 1 {
            bits.get_mut(position..end)?.fill(true);
        }
        position = end;
        for _ in 0..marker >> 33 {
            let (word, end) = (u64::from_be_bytes(take(&mut words)?), position.checked_add(64)?);
            for bit in (0..64).filter(|bit| word >> bit & 1 == 1) {
                *bits.get_mut(position + bit)? = true;
            }
            position = end;
        }
    }
    Some(bits)
}
