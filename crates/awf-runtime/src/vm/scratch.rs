//! The scratch disk, which takes all that a guest writes. It starts as an empty ext4 file system.

use crate::{Result, artifact, host};
use awf_sys::Context;
use serde_bytes::ByteBuf;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// The features are spelled out, as a newer mke2fs would add some that the guest lacks.
const ARGUMENTS: &str = "-q -F -m0 -b4096 -I256 -i16384 -G512 -J size=16 \
    -O none,has_journal,extent,huge_file,large_file,flex_bg,dir_index,dir_nlink,\
    filetype,ext_attr,extra_isize,sparse_super,sparse_super2,uninit_bg \
    -E lazy_itable_init=1,lazy_journal_init=1,nodiscard,num_backup_sb=0";

/// The few pages that mke2fs fills, each with its offset.
type Blank = Vec<(u64, ByteBuf)>;

/// Runs mke2fs once for each size of disk, and remembers what it wrote.
pub struct Formatter {
    pub mke2fs: PathBuf,
    pub memory: PathBuf,
}

impl Formatter {
    /// The file is sparse, so it takes only the room that the guest uses.
    pub fn create(&self, image: &Path, size: u64) -> Result<()> {
        const ACTION: &str = "create the scratch disk";
        let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(image);
        let file = file.and_then(|file| file.set_len(size).map(|()| file)).to(ACTION)?;
        let key = artifact::sha256(format!("{size} {ARGUMENTS}").as_bytes()).to(ACTION)?;
        let memo = self.memory.join(format!("{key}-blank"));
        let blank = fs::read(&memo).ok().and_then(|bytes| postcard::from_bytes(&bytes).ok());
        if let Some::<Blank>(pages) = blank {
            return Ok(pages
                .iter()
                .try_for_each(|(at, page)| file.write_all_at(page, *at))
                .to(ACTION)?);
        }
        host::run_tool(host::tool_command(&self.mke2fs).args(ARGUMENTS.split(' ')).arg(image))?;
        // Without the memo, the next run only takes longer.
        let _ = self.remember(&file, &memo);
        Ok(())
    }

    fn remember(&self, file: &File, memo: &Path) -> io::Result<()> {
        let mut pages = Blank::new();
        awf_sys::fs::for_each_filled_page(file, |at, page| pages.push((at, ByteBuf::from(page))))?;
        fs::create_dir_all(&self.memory)?;
        let mut draft = tempfile::NamedTempFile::new_in(&self.memory)?;
        draft.write_all(&postcard::to_stdvec(&pages).map_err(io::Error::other)?)?;
        draft.as_file().sync_data()?;
        Ok(draft.persist(memo).map(drop)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remembered_disk_equals_the_formatted_one() {
        let dir = tempfile::tempdir().unwrap();
        let create = |mke2fs: &str, name: &str, size| {
            let formatter = Formatter { mke2fs: mke2fs.into(), memory: dir.path().join("memory") };
            formatter.create(&dir.path().join(name), size).ok()?;
            artifact::sparse_sha256(&File::open(dir.path().join(name)).unwrap()).ok()
        };
        let formatted = create("/sbin/mke2fs", "first", 1 << 30).unwrap();
        assert_eq!(create("/absent", "second", 1 << 30), Some(formatted));
        assert_eq!(create("/absent", "larger", 2 << 30), None);
    }
}
