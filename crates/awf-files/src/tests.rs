use crate::Export;
use crate::server::Server;
use crate::wire::{self, Fields, Reply};
use rustix::io::Errno;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

struct Guest(Server, tempfile::TempDir);

impl Guest {
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir_all(dir.path().join("view/shared")).unwrap();
        for name in ["view/fixed", "outside"] {
            fs::write(dir.path().join(name), "kept").unwrap();
        }
        symlink("..", dir.path().join("view/shared/up")).unwrap();
        symlink("../fixed", dir.path().join("view/shared/link")).unwrap();
        let export = Export { owner: (1, 1), shared: vec!["/shared".into()] };
        Self(Server::new(&dir.path().join("view"), export).unwrap(), dir)
    }

    /// The first field of the reply.
    fn ask(&mut self, opcode: u32, node: u64, numbers: &[u32], rest: &[u8]) -> Result<u64, Errno> {
        let (mut request, mut reply) = (Vec::new(), Vec::new());
        request.u32s(&[0, opcode]);
        request.u64s(&[9, node, 0, 0]);
        request.u32s(numbers);
        request.extend(rest);
        if !self.0.answer(&request, &mut reply)? {
            return Ok(0);
        }
        match Fields(&reply[4..]).u32()?.cast_signed() {
            0 => Ok(Fields(&reply[16..]).u64().unwrap_or(0)),
            error => Err(Errno::from_raw_os_error(-error)),
        }
    }

    fn assert_untouched(&self) {
        for name in ["view/fixed", "outside"] {
            assert_eq!(fs::read(self.1.path().join(name)).unwrap(), b"kept");
        }
        assert_eq!(fs::read_dir(self.1.path().join("view")).unwrap().count(), 2);
    }
}

#[test]
fn only_shared_paths_can_be_written_and_no_name_leads_out() {
    let mut guest = Guest::new();
    let (create, write_only) = ([1, 0o6755, 0, 0], [1, 0]);
    let shared = guest.ask(wire::LOOKUP, 1, &[], b"shared\0").unwrap();
    guest.ask(wire::CREATE, shared, &create, b"new\0").unwrap();
    assert_eq!(
        fs::metadata(guest.1.path().join("view/shared/new")).unwrap().permissions().mode() & 0o7000,
        0
    );

    let [fixed, up, link] = [(1, &b"fixed\0"[..]), (shared, b"up\0"), (shared, b"link\0")]
        .map(|(parent, name)| guest.ask(wire::LOOKUP, parent, &[], name).unwrap());
    assert_eq!(guest.ask(wire::CREATE, 1, &create, b"new\0"), Err(Errno::ROFS));
    assert_eq!(guest.ask(wire::OPEN, fixed, &write_only, b""), Err(Errno::ROFS));
    assert_eq!(guest.ask(wire::OPEN, link, &write_only, b""), Err(Errno::LOOP));
    assert_eq!(guest.ask(wire::CREATE, up, &create, b"new\0"), Err(Errno::NOTDIR));
    for name in [&b"..\0"[..], b"../outside\0", b"unterminated"] {
        assert_eq!(guest.ask(wire::LOOKUP, 1, &[], name), Err(Errno::INVAL));
    }
    guest.assert_untouched();
}

#[test]
fn random_requests_change_nothing_outside_the_shared_paths() {
    let (mut guest, mut rng) = (Guest::new(), fastrand::Rng::with_seed(3));
    let names: [&[u8]; 6] = [b"shared\0", b"fixed\0", b"up\0", b"link\0", b"a\0", b"..\0"];
    let mut succeeded = 0;
    for _ in 0..50_000 {
        let numbers: Vec<u32> = (0..rng.choice([0, 0, 2, 4, 6, 10, 22]).unwrap())
            .map(|at| rng.u32(..16) * ((at + 1) % 2))
            .collect();
        let rest = [*rng.choice(&names).unwrap(), *rng.choice(&names).unwrap()].concat();
        let opcode = if rng.bool() { wire::LOOKUP } else { rng.u32(3..46) };
        succeeded += usize::from(guest.ask(opcode, rng.u64(1..12), &numbers, &rest).is_ok());
    }
    assert!(succeeded > 1000);
    guest.assert_untouched();
}
