//! A real Debian image from a real registry. `scripts/test-image` prepares both and runs this.

#[path = "../../awf-image/tests/image/fixture.rs"]
mod fixture;

use awf_testkit::{Case, Run, World, eventually};
use fixture::{Blobs, MANIFEST, Tar, digest};
use std::path::PathBuf;
use std::process::{ExitCode, Stdio};

const REGISTRY: &str = "localhost:5000";

fn main() -> ExitCode {
    let cases = vec![Case::new("image-debootstrap", debootstrap).qemu()];
    awf_testkit::main(env!("CARGO_BIN_EXE_awf"), cases)
}

fn debootstrap(world: &World) {
    let dir =
        PathBuf::from(std::env::var_os("AWF_TEST_IMAGE_DIR").expect("run scripts/test-image"));
    let config = world.write(
        world.dir.join("registry.yml"),
        format!(
            "version: 0.1\nlog: {{level: error}}\nhttp: {{addr: '{REGISTRY}'}}\n\
             storage: {{filesystem: {{rootdirectory: {}/registry}}}}\n",
            world.dir.display()
        ),
    );
    let mut registry = world.program(dir.join("registry/usr/bin/docker-registry"));
    let mut registry = registry.arg("serve").arg(config).stdout(Stdio::null()).spawn().unwrap();
    eventually(|| match world.outside(&format!("curl -fsS {REGISTRY}/v2/")) {
        answer if answer.code == 0 => Ok(()),
        answer => Err(answer.stderr),
    });
    push(world, Tar(std::fs::read(dir.join("minbase.tar")).unwrap()));

    let reference = format!("{REGISTRY}/debian:minbase");
    world.awf().args(["image", "pull", &reference]).run().ok();
    registry.kill().unwrap();
    registry.wait().unwrap();

    // `dpkg --verify` prints each file that differs from its package's checksum.
    let script = r#"set -e; echo "differ: [$(dpkg --verify dpkg perl-base libc6 coreutils)]"
        dpkg-query -W -f '${Package} ${db:Status-Status}\n' perl-base
        perl -MPOSIX -e 'print "perl ", floor(42.5), "\n"' | tee result
        command -v python3 || echo no python"#;
    let output = world.run(&["--image", &reference], script).ok();
    output.prints("differ: []\nperl-base installed\nperl 42\nno python\n");
    assert_eq!(world.read("result"), "perl 42\n");
}

fn push(world: &World, layer: Tar) {
    let mut blobs = Blobs::default();
    let image = blobs.image(&[layer]);
    let manifest = blobs.0.remove(digest(&image)).unwrap();
    let (base, body) = (format!("{REGISTRY}/v2/debian"), world.dir.join("body"));
    let put = |bytes: &[u8], media_type: &str, url: &str| {
        world.write(&body, bytes);
        let curl = format!("curl -fsS -T {} -H 'Content-Type: {media_type}'", body.display());
        world.outside(&format!("{curl} \"{url}\"")).ok();
    };
    for (digest, bytes) in &blobs.0 {
        let begin = format!("curl -fsS -X POST -w '%header{{location}}' {base}/blobs/uploads/");
        let location = world.outside(&begin).ok().stdout;
        put(bytes, "application/octet-stream", &format!("{location}&digest={digest}"));
    }
    put(&manifest, MANIFEST, &format!("{base}/manifests/minbase"));
}
