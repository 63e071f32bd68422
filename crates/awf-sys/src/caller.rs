//! Who started AWF, and the moves between that identity and root.

use crate::{Context, Ids, Result, checked};
use rustix::process::getuid;
use std::ffi::{CStr, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Privilege {
    /// An ordinary user. Namespaces come from a user namespace.
    User,
    /// Root on behalf of an ordinary user.
    Sudo,
    /// Root with nobody behind it, as on many CI runners.
    Root,
}

#[derive(Clone, Debug)]
pub struct Caller {
    pub privilege: Privilege,
    pub ids: Ids,
    pub name: OsString,
    pub home: PathBuf,
}

impl Caller {
    /// Finds out who is calling. Under `sudo`, the process acts as that user from here on and
    /// keeps root in reserve.
    pub fn assume() -> Result<Self> {
        let number = |name| std::env::var(name).ok()?.parse::<u32>().ok();
        let own = Ids::current();
        let (privilege, ids) = match (own.uid, number("SUDO_UID"), number("SUDO_GID")) {
            (0, Some(uid @ 1..), Some(gid)) => (Privilege::Sudo, Ids { uid, gid }),
            (0, ..) => (Privilege::Root, own),
            _ => (Privilege::User, own),
        };
        let account = account(ids.uid);
        // Without -E, sudo points HOME at root's own.
        let is_roots = |home: &PathBuf| self::account(0).is_some_and(|root| root.1 == *home);
        let home = std::env::var_os("HOME")
            .map(PathBuf::from)
            .filter(|home| home.is_absolute() && home.parent().is_some())
            .filter(|home| !(privilege == Privilege::Sudo && is_roots(home)))
            .or_else(|| account.clone().map(|account| account.1))
            .ok_or(std::io::Error::other("HOME is not an absolute path"))
            .to("find the home directory")?;
        let name = account.map_or_else(|| "awf".into(), |account| account.0);
        if privilege == Privilege::Sudo {
            let name = std::ffi::CString::new(name.as_bytes()).to("read the user's name")?;
            // SAFETY: `name` is a C string.
            checked(unsafe { libc::initgroups(name.as_ptr(), ids.gid) }).to("set groups")?;
            set_ids(Ids::ROOT, ids)?;
        }
        Ok(Self { privilege, ids, name, home })
    }

    pub fn has_root(&self) -> bool {
        self.privilege != Privilege::User
    }

    /// Runs `action` with the rights that the keeper will have.
    pub fn privileged<T>(&self, action: impl FnOnce() -> T) -> Result<T> {
        if self.privilege != Privilege::Sudo {
            return Ok(action());
        }
        set_ids(Ids::ROOT, Ids::ROOT)?;
        let value = action();
        set_ids(Ids::ROOT, self.ids)?;
        Ok(value)
    }

    /// Runs `action` so that the programs it starts cannot regain root.
    pub fn unprivileged<T>(&self, action: impl FnOnce() -> T) -> Result<T> {
        if self.privilege != Privilege::Sudo {
            return Ok(action());
        }
        // Only the saved id stays root, and executing a program overwrites that.
        // SAFETY: these calls take plain numbers.
        let set_real = |Ids { uid, gid }| unsafe {
            checked(libc::setresgid(gid, self.ids.gid, 0))?;
            checked(libc::setresuid(uid, self.ids.uid, 0))
        };
        set_real(self.ids).to("set root aside")?;
        let value = action();
        set_real(Ids::ROOT).to("take root back")?;
        Ok(value)
    }

    /// Under `sudo`, gives up root for good.
    pub fn give_up_root(&self) -> Result<()> {
        if self.privilege == Privilege::Sudo { set_ids(self.ids, self.ids) } else { Ok(()) }
    }
}

/// Becomes `ids`, with no other group and no way back. The process must be able to set ids.
pub fn become_user(ids: Ids) -> Result<()> {
    // SAFETY: an empty list is never read.
    checked(unsafe { libc::setgroups(0, std::ptr::null()) }).to("clear groups")?;
    set_ids(ids, ids)
}

/// Sets the real and saved ids to `reserve` and the effective ones to `acting`, in every thread.
pub(crate) fn set_ids(reserve: Ids, acting: Ids) -> Result<()> {
    // SAFETY: these calls take plain numbers.
    unsafe {
        if getuid().is_root() {
            checked(libc::seteuid(0)).to("regain root")?;
        }
        checked(libc::setresgid(reserve.gid, acting.gid, reserve.gid))
            .and_then(|_| checked(libc::setresuid(reserve.uid, acting.uid, reserve.uid)))
            .to(format_args!("become {}:{}", acting.uid, acting.gid))?;
    }
    Ok(())
}

/// The home directory of the user with this name.
pub fn home_of(name: &[u8]) -> Option<PathBuf> {
    look_up(Key::Name(&std::ffi::CString::new(name).ok()?)).map(|(_, home)| home)
}

/// The name and home directory of a user.
fn account(uid: u32) -> Option<(OsString, PathBuf)> {
    look_up(Key::Id(uid))
}

enum Key<'a> {
    Id(u32),
    Name(&'a CStr),
}

fn look_up(key: Key<'_>) -> Option<(OsString, PathBuf)> {
    let mut entry = std::mem::MaybeUninit::<libc::passwd>::uninit();
    let mut strings = [0; 4096];
    let mut found = std::ptr::null_mut();
    // SAFETY: the buffers outlive the call. On success `found` points at `entry`, whose strings
    // lie in `strings` and are copied out before either goes away.
    unsafe {
        let (entry, buffer) = (entry.as_mut_ptr(), strings.as_mut_ptr());
        match key {
            Key::Id(uid) => libc::getpwuid_r(uid, entry, buffer, strings.len(), &raw mut found),
            Key::Name(name) => {
                libc::getpwnam_r(name.as_ptr(), entry, buffer, strings.len(), &raw mut found)
            }
        };
        let text = |pointer| OsStr::from_bytes(CStr::from_ptr(pointer).to_bytes()).to_owned();
        found.as_ref().map(|entry| (text(entry.pw_name), text(entry.pw_dir).into()))
    }
}
