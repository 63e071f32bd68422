//! Real clients reach an allowed host and fail on a denied one, with no set-up of their own.

use super::{NO_PROXY, PRELUDE, assert_empty, assert_logged, forbidden};
use crate::git_server::http_backend;
use awf_testkit::mock::listen;
use awf_testkit::{Case, World};
use std::os::fd::OwnedFd;
use std::process::Command;

const CURL: &str = "curl -fsS";
const PYTHON: &str = "/usr/bin/python3 fetch.py";
const JAVA: &str = "java -XX:TieredStopAtLevel=1 -cp . Fetch";
const NODE: &str = "node fetch.mjs";

/// Verifies as strictly as Python 3.13 does by default.
const FETCH_PY: &str = "import ssl, sys, urllib.request
context = ssl.create_default_context()
context.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
print(urllib.request.urlopen(sys.argv[1], context=context).read().decode())";
const FETCH_JS: &str = "const answer = await fetch(process.argv[2]);
console.log(await answer.text());
process.exitCode = answer.ok ? 0 : 1;";
const FETCH_JAVA: &str = "class Fetch { public static void main(String[] url) throws Exception {
    java.net.URI.create(url[0]).toURL().openStream().transferTo(System.out);
    System.out.flush();
} }";

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("egress-clients-by-proxy", |world| {
            fetch_with(world, &[], "", &[CURL, PYTHON, JAVA]);
        })
        .once(),
        Case::new("egress-clients-transparent", |world| {
            // The JVM keeps only its trust store.
            let store = "export JAVA_TOOL_OPTIONS=-Djavax.net.ssl.trustStore=/run/awf/cacerts.jks";
            let setup = format!("{NO_PROXY}; {store}");
            fetch_with(world, &["--transparent"], &setup, &[CURL, PYTHON, JAVA, NODE]);
        })
        .once()
        .qemu(),
        Case::new("egress-clients-bumped", |world| {
            fetch_with(world, &["--transparent", "--ssl-bump"], "", &[CURL, PYTHON, JAVA, NODE]);
            assert_logged(world, "GET 200 TCP_MISS:HIER_DIRECT https://ok.test/");
        })
        .once()
        .qemu(),
        Case::new("egress-git-https", git_https).once(),
        Case::new("egress-git-ssh", git_ssh).once(),
    ]
}

fn fetch_with(world: &World, flags: &[&str], setup: &str, clients: &[&str]) {
    world.use_host_tools();
    let (ok, no) = (world.network.page("ok.test", "welcome"), forbidden(world, "no.test"));
    for (name, text) in
        [("fetch.py", FETCH_PY), ("fetch.mjs", FETCH_JS), ("Fetch.java", FETCH_JAVA)]
    {
        world.write(name, text);
    }
    world.outside("javac Fetch.java").ok();
    let tries = clients.iter().map(|client| {
        format!(
            "for s in http https; do {client} $s://ok.test/; fails {client} $s://no.test/; done\n"
        )
    });
    let script = format!("{PRELUDE}\n{setup}\n{}", tries.collect::<String>());
    let output = world.run(&[&["--allow-domains=ok.test"], flags].concat(), &script).ok();
    assert_eq!(output.stdout.matches("welcome").count(), 2 * clients.len(), "{output}");
    assert_eq!(ok.requests.take().len(), 2 * clients.len());
    assert_empty(&no.connections);
    output.says("--allow-domains no.test");
}

/// Makes `served/app`, a repository with one commit, beside the workspace.
fn repository(world: &World) {
    let script = "git config --global user.name Test; git config --global user.email test@ok.test
        git init -qb main ../seed; cd ../seed; echo welcome >README; git add .; git commit -qm one
        git clone -q --bare . ../served/app; git -C ../served/app config http.receivepack true";
    world.outside(script).ok();
}

fn git_https(world: &World) {
    repository(world);
    let root = world.dir.join("served");
    world.network.site("git.test", move |request, to| http_backend(&root, request, to));
    let no = forbidden(world, "no.test");
    let work = "cd /tmp; git clone -q https://git.test/app; cd app; cat README
        git commit -q --allow-empty -m more";
    let commits = || world.outside("git -C ../served/app rev-list --count main").stdout;

    let script = format!("{PRELUDE}; {work}; git push -q; fails git clone https://no.test/app");
    world.run(&["--allow-domains=git.test"], &script).ok().prints("welcome");
    assert_eq!(commits(), "2\n");
    assert_empty(&no.connections);

    let fetch_only = "--allow-urls=GET https://git.test/*/info/refs?service=git-upload-pack,
        POST https://git.test/*/git-upload-pack";
    let flags = ["--allow-domains=git.test", "--ssl-bump", fetch_only];
    let output = world.run(&flags, &format!("{PRELUDE}; {work}; fails git push")).ok();
    output.prints("welcome").says("remote: AWF denied git.test:443");
    assert_eq!(commits(), "2\n");
}

fn git_ssh(world: &World) {
    repository(world);
    let (dir, uid) = (world.dir.display(), world.uid);
    world.admin(&format!(
        "ssh-keygen -qt ed25519 -N '' -f host_key
        {{ cat /etc/passwd; echo 'git:*:{uid}:{uid}::{dir}/home:/bin/sh'; }} >passwd
        mount --bind passwd /etc/passwd; mount -t tmpfs -o mode=755 tmpfs /run; mkdir /run/sshd
        printf '%s\\n' 'HostKey {dir}/host_key' 'AuthorizedKeysFile {dir}/workspace/key.pub' \
            'StrictModes no' >sshd_config"
    ));
    world.outside("ssh-keygen -qt ed25519 -N '' -f key").ok();
    let (address, config) = ([203, 0, 113, 22].into(), world.dir.join("sshd_config"));
    listen(address, 22, move |stream| {
        let (input, output) = (OwnedFd::from(stream.try_clone()?), OwnedFd::from(stream));
        let mut sshd = Command::new("/usr/sbin/sshd");
        sshd.arg("-if").arg(&config).stdin(input).stdout(output).status().map(drop)
    });
    for name in ["git.test", "no.test"] {
        world.network.add_name(name, address);
    }
    let trust =
        r#"export GIT_SSH_COMMAND="${GIT_SSH_COMMAND:-ssh} -i key -o StrictHostKeyChecking=no""#;
    let clone = |host: &str| format!("git clone -q git@{host}:{dir}/served/app");
    world.outside(&format!("{trust}; {} ../control", clone("no.test"))).ok();

    let (allowed, denied) = (clone("git.test"), clone("no.test"));
    let script =
        format!("{PRELUDE}; {trust}; {allowed} /tmp/a; cat /tmp/a/README; fails {denied} /tmp/b");
    let output = world.run(&["--allow-domains=git.test:22"], &script).ok();
    output.prints("welcome").says("AWF denied no.test:22");
    world.run(&["--allow-domains=git.test:22", "--transparent"], &script).ok().prints("welcome");
}
