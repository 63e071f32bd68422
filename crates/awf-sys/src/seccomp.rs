//! System call filters.
//!
//! They are assembled here because they need a range check on the call number (against the x32
//! ABI) and user notification, and seccompiler offers neither.

use crate::{Context, Result, checked};
use libc::{c_long, sock_filter};
use std::os::fd::{FromRawFd, OwnedFd};

#[cfg(target_arch = "x86_64")]
const AUDIT_ARCH: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
const AUDIT_ARCH: u32 = 0xc000_00b7;
const X32_CALLS: u32 = 0x4000_0000;

/// Interfaces that no namespace separates from the host, or with a long record of kernel flaws.
const DENIED: &[c_long] = &[
    libc::SYS_acct,
    libc::SYS_add_key,
    libc::SYS_bpf,
    libc::SYS_delete_module,
    libc::SYS_fanotify_init,
    libc::SYS_finit_module,
    libc::SYS_init_module,
    libc::SYS_io_uring_setup,
    libc::SYS_kexec_load,
    libc::SYS_keyctl,
    libc::SYS_open_by_handle_at,
    libc::SYS_perf_event_open,
    libc::SYS_quotactl,
    libc::SYS_request_key,
    libc::SYS_syslog,
    libc::SYS_userfaultfd,
];

/// The families that a network namespace contains. Above all, vsock is not among them.
const SOCKET_FAMILIES: [i32; 4] = [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK];

/// The filter for a program that shares the host's kernel.
#[derive(Clone, Copy, Debug, Default)]
pub struct Profile {
    /// For a program whose files land on the host as root's: it may not make them setuid or setgid.
    pub forbid_setuid: bool,
}

/// The calls that take a file mode, each with that argument's place.
const MODE_CALLS: &[(c_long, u32)] = &[
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_chmod, 1),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_creat, 1),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_mknod, 1),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_open, 2),
    (libc::SYS_fchmod, 1),
    (libc::SYS_fchmodat, 2),
    (452, 2), // fchmodat2
    (libc::SYS_mknodat, 2),
    (libc::SYS_openat, 3),
];

impl Profile {
    pub(crate) fn install(self) -> Result<()> {
        let mut filter = Filter::new();
        for call in DENIED {
            filter.on(*call, &[fail(libc::EPERM)]);
        }
        let mut families = vec![load_argument(0)];
        for family in SOCKET_FAMILIES {
            families.extend([jump(libc::BPF_JEQ, family.cast_unsigned(), 1), ALLOW]);
        }
        families.push(fail(libc::EAFNOSUPPORT));
        filter.on(libc::SYS_socket, &families);
        filter.on(libc::SYS_socketpair, &families);
        if self.forbid_setuid {
            let is_setuid = jump(libc::BPF_JSET, libc::S_ISUID | libc::S_ISGID, 1);
            for (call, mode) in MODE_CALLS {
                filter.on(*call, &[load_argument(*mode), is_setuid, fail(libc::EPERM), ALLOW]);
            }
            // Its mode is in memory, out of a filter's sight.
            filter.on(libc::SYS_openat2, &[fail(libc::ENOSYS)]);
        }
        filter.install(0).map(drop)
    }
}

/// Which calls of this thread and its descendants wait for a [`crate::notify::Listener`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Watch {
    pub renames: bool,
    pub user_namespaces: bool,
}

impl Watch {
    pub(crate) fn install(self) -> Result<OwnedFd> {
        let notify = stop(libc::SECCOMP_RET_USER_NOTIF);
        let mut filter = Filter::new();
        if self.renames {
            #[cfg(target_arch = "x86_64")]
            for call in [libc::SYS_rename, libc::SYS_renameat] {
                filter.on(call, &[notify]);
            }
            #[cfg(target_arch = "aarch64")]
            filter.on(crate::notify::SYS_RENAMEAT, &[notify]);
            filter.on(libc::SYS_renameat2, &[notify]);
        }
        if self.user_namespaces {
            filter.on_new_user_namespace(notify);
        }
        let fd = filter.install(libc::SECCOMP_FILTER_FLAG_NEW_LISTENER)?;
        // SAFETY: with that flag the kernel returns a new descriptor, which nothing else owns.
        Ok(unsafe { OwnedFd::from_raw_fd(fd) })
    }
}

struct Filter(Vec<sock_filter>);

impl Filter {
    /// Refuses the calls of any other ABI, whose numbers mean something else.
    fn new() -> Self {
        let unknown = fail(libc::ENOSYS);
        let is_native = sock_filter { jt: 1, ..jump(libc::BPF_JEQ, AUDIT_ARCH, 0) };
        let is_x32 = jump(libc::BPF_JGE, X32_CALLS, 1);
        Self(vec![load(4), is_native, unknown, load(0), is_x32, unknown])
    }

    /// Runs `body`, which must end in a verdict, for one call.
    fn on(&mut self, call: c_long, body: &[sock_filter]) {
        let call = u32::try_from(call).expect("call numbers are small");
        let length = u8::try_from(body.len()).expect("rules are short");
        self.0.push(jump(libc::BPF_JEQ, call, length));
        self.0.extend(body);
    }

    fn on_new_user_namespace(&mut self, verdict: sock_filter) {
        let is_new_user = jump(libc::BPF_JSET, libc::CLONE_NEWUSER.cast_unsigned(), 1);
        for call in [libc::SYS_clone, libc::SYS_unshare] {
            self.on(call, &[load_argument(0), is_new_user, verdict, ALLOW]);
        }
        // Its flags are in memory, out of a filter's sight. Told this, libc uses `clone`.
        self.on(libc::SYS_clone3, &[fail(libc::ENOSYS)]);
    }

    fn install(mut self, flags: libc::c_ulong) -> Result<i32> {
        self.0.push(ALLOW);
        let len = u16::try_from(self.0.len()).expect("filters are short");
        let program = libc::sock_fprog { len, filter: self.0.as_mut_ptr() };
        let mode = libc::SECCOMP_SET_MODE_FILTER;
        // SAFETY: the kernel copies `len` instructions from a live vector.
        let status = unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) };
        let status = checked(status).to("install a seccomp filter")?;
        Ok(i32::try_from(status).expect("zero or a descriptor"))
    }
}

const ALLOW: sock_filter = stop(libc::SECCOMP_RET_ALLOW);

#[expect(clippy::cast_possible_truncation, reason = "opcodes have 16 bits")]
const fn instruction(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

/// Loads the word at this offset of `seccomp_data`.
const fn load(offset: u32) -> sock_filter {
    instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset)
}

/// Loads the low half of an argument.
const fn load_argument(index: u32) -> sock_filter {
    load(16 + 8 * index)
}

/// Goes on if the loaded word passes `test`, and otherwise skips some instructions.
const fn jump(test: u32, value: u32, skip: u8) -> sock_filter {
    sock_filter { jf: skip, ..instruction(libc::BPF_JMP | test | libc::BPF_K, value) }
}

const fn stop(verdict: u32) -> sock_filter {
    instruction(libc::BPF_RET | libc::BPF_K, verdict)
}

const fn fail(errno: i32) -> sock_filter {
    stop(libc::SECCOMP_RET_ERRNO | errno.cast_unsigned())
}
