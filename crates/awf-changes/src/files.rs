//! Listing a directory and finding a file's data, for both ends of the stream.

use std::ffi::{OsStr, OsString};
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{Dir, SeekFrom, seek};
use rustix::io::Errno;

/// The names in a directory, in byte order, without `.` and `..`.
pub fn names_in(directory: impl AsFd) -> io::Result<Vec<OsString>> {
    let mut names = Vec::new();
    for entry in Dir::read_from(directory)? {
        let entry = entry?;
        let name = entry.file_name().to_bytes();
        if name != b"." && name != b".." {
            names.push(OsStr::from_bytes(name).to_owned());
        }
    }
    names.sort_unstable();
    Ok(names)
}

/// The parts of a stretch of a file that are not holes.
pub fn data_ranges(file: impl AsFd, stretch: Range<u64>) -> io::Result<Vec<Range<u64>>> {
    let mut ranges = Vec::new();
    let Range { start: mut position, end: size } = stretch;
    while position < size {
        let range = match seek(&file, SeekFrom::Data(position)) {
            Ok(start) if start >= size => break,
            Ok(start) => start..seek(&file, SeekFrom::Hole(start))?.clamp(start + 1, size),
            Err(Errno::NXIO) => break,
            // This filesystem does not report holes.
            Err(Errno::INVAL | Errno::NOTSUP) => position..size,
            Err(error) => return Err(error.into()),
        };
        position = range.end;
        ranges.push(range);
    }
    Ok(ranges)
}
