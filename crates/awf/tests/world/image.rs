//! `awf image` against mock registries, and `--image` in a virtual machine.

#[path = "../../../awf-image/tests/image/fixture.rs"]
mod fixture;

use awf_testkit::mock::{Connection, Request, Site, listen, respond};
use awf_testkit::{Caller, Case, Output, Run, Runtime, World};
use fixture::{ARCHITECTURE, Blobs, Tar, digest, for_platform};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;

const APP: &str = "registry.example/team/app:1";
/// `user:hunter2`
const LOGIN: &str = "Basic dXNlcjpodW50ZXIy";

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("image-pull-list-remove", pull_list_remove).namespace(),
        Case::new("image-tokens-and-redirects", tokens_and_redirects).once(),
        Case::new("image-basic-login", basic_login).once(),
        Case::new("image-bad-registries", bad_registries).once(),
        Case::new("image-plain-http", plain_http).once(),
        Case::new("image-proxy", proxy).once(),
        Case::new("image-boots", boots).on(Runtime::Qemu, &[Caller::User, Caller::Sudo]).each_vmm(),
    ]
}

/// One repository, whose tag `1` is an index of two platforms.
#[derive(Clone)]
struct Repository {
    blobs: Blobs,
    tagged: String,
}

impl Repository {
    fn of(layers: &[Tar]) -> Self {
        let mut blobs = Blobs::default();
        let foreign = for_platform(blobs.image(&[]), "s390x", None);
        let ours = for_platform(blobs.image(layers), ARCHITECTURE, None);
        Self { tagged: digest(&blobs.index(&[foreign, ours])).to_owned(), blobs }
    }

    fn small() -> Self {
        Self::of(&[Tar::default().file_with(0, "etc/shadow", "closed even to its owner")])
    }

    fn answer(&self, request: &Request, to: &mut dyn Connection) -> io::Result<()> {
        let name = request.path.rsplit('/').next().unwrap();
        match self.blobs.0.get(if name == "1" { self.tagged.as_str() } else { name }) {
            Some(bytes) => respond(to, 200, &[], bytes),
            None => respond(to, 404, &[], br#"{"errors":[{"message":"unknown \u001b[2J"}]}"#),
        }
    }

    fn serve(self, world: &World, name: &str) -> Site {
        world.network.site(name, move |request, to| self.answer(request, to))
    }
}

fn image(world: &World, arguments: &[&str]) -> Output {
    world.awf().arg("image").args(arguments).run()
}

fn log_in(world: &World, key: &str, entry: &str) {
    let other = r#""other.example": {"auth": "b3RoZXI6b3RoZXI="}"#;
    let config = format!("\u{feff}{{\"auths\": {{{other},\r\n\"{key}\": {entry}}}}}\r\n");
    world.write(world.home.join(".docker/config.json"), config);
}

/// The `Authorization` header of each request since the last call.
fn authorizations(site: &Site) -> Vec<String> {
    let header = |request: &Request| request.header("authorization").unwrap_or("-").to_owned();
    site.requests.take().iter().map(header).collect()
}

fn pull_list_remove(world: &World) {
    let repository = Repository::small();
    let pinned = format!("registry.example/team/app@{}", repository.tagged);
    let registry = repository.serve(world, "registry.example");
    image(world, &["pull", APP]).ok().says("is ready for --image");
    assert_eq!(registry.requests.take().len(), 4, "index, manifest, configuration and layer");
    image(world, &["pull", &pinned]).ok();
    assert_eq!(registry.requests.take().len(), 3, "the layer is not fetched again");
    image(world, &["list"]).ok().prints(APP).prints(&pinned);

    let files = || world.outside("find ~/.local/share/awf -name '*.erofs' -printf '%U %m,'").stdout;
    image(world, &["remove", APP]).ok();
    assert_eq!(files(), format!("{} 644,", world.uid));
    image(world, &["remove", &pinned]).ok();
    assert_eq!(files(), "");
    image(world, &["remove", APP]).exits(1).says("no pulled image is called");
    let unknown = image(world, &["pull", "registry.example/team/app:2"]).exits(1);
    unknown.says("404 Not Found").says(r"unknown \u{1b}[2J").says("check the name and tag");
}

fn tokens_and_redirects(world: &World) {
    let challenge = |host| format!(r#"Bearer realm="https://{host}/token",service="a b""#);
    let auth =
        world.network.site("auth.example", |_, to| respond(to, 200, &[], br#"{"token":"t"}"#));
    let thief = world.network.page("thief.example", r#"{"token":"t"}"#);
    let repository = Repository::small();
    let cdn = world.network.site("cdn.example", {
        let repository = repository.clone();
        move |request, to| match request.path.contains("lure") {
            true => respond(to, 401, &[("WWW-Authenticate", &challenge("thief.example"))], b""),
            false => repository.answer(request, to),
        }
    });
    let count = AtomicUsize::new(0);
    let registry = world.network.site("registry.example", move |request, to| {
        let has_expired = count.fetch_add(1, Ordering::Relaxed) == 2;
        if request.header("authorization") != Some("Bearer t") || has_expired {
            respond(to, 401, &[("WWW-Authenticate", &challenge("auth.example"))], b"")
        } else if request.path.contains("/blobs/") {
            respond(to, 307, &[("Location", &format!("https://cdn.example{}", request.path))], b"")
        } else {
            repository.answer(request, to)
        }
    });

    image(world, &["pull", APP]).ok();
    let asked = auth.requests.take();
    assert_eq!(asked.len(), 2, "once at first, and once when the token ran out");
    assert_eq!(asked[0].path, "/token?scope=repository%3Ateam%2Fapp%3Apull&service=a%20b");
    assert_eq!(asked[0].header("authorization"), None);
    assert_eq!(authorizations(&cdn), ["-", "-"]);

    log_in(world, "https://Registry.Example/v1/", r#"{"auth": "dXNlcjpodW50ZXIy"}"#);
    image(world, &["pull", APP]).ok();
    assert_eq!(authorizations(&auth), [LOGIN]);
    assert_eq!(authorizations(&cdn), ["-"]);
    assert!(!authorizations(&registry).contains(&LOGIN.to_owned()));

    world.outside("curl -sf https://thief.example").ok();
    thief.connections.take();
    image(world, &["pull", "registry.example/lure:1"]).exits(1).says("cdn.example answered 401");
    assert_eq!(thief.connections.take(), [0; 0]);
}

fn basic_login(world: &World) {
    let repository = Repository::small();
    world.network.site("registry.example", move |request, to| {
        if request.header("authorization") != Some(LOGIN) {
            respond(to, 401, &[("WWW-Authenticate", r#"Basic realm="r""#)], b"")
        } else if request.path.starts_with("/v2/") {
            respond(to, 302, &[("Location", &format!("/moved{}", request.path))], b"")
        } else {
            repository.answer(request, to)
        }
    });
    image(world, &["pull", APP]).exits(1).says("add a login for registry.example");
    log_in(world, "registry.example", r#"{"username": "user", "password": "wrong"}"#);
    image(world, &["pull", APP]).exits(1).says("check the name, and the login");
    log_in(world, "registry.example", r#"{"username": "user", "password": "hunter2"}"#);
    image(world, &["pull", APP]).ok();
}

fn bad_registries(world: &World) {
    let good = Repository::small();
    let site = good.clone().serve(world, "registry.example");
    let mut forged = good.clone();
    forged.blobs.0.get_mut(&good.tagged).unwrap().push(b' ');
    forged.serve(world, "forged.example");
    let pinned = format!("forged.example/app@{}", good.tagged);
    image(world, &["pull", &pinned]).exits(1).says("the manifest does not match its digest");

    let (plain, secure) = ("http://registry.example/1", "https://registry.example/1");
    for (name, status, header, reason) in [
        ("loop.example", 302, ("Location", "/again".to_owned()), "redirects more than 5 times"),
        ("plain.example", 302, ("Location", plain.to_owned()), "not an HTTPS URL"),
        (
            "realm.example",
            401,
            ("WWW-Authenticate", format!("Bearer realm={plain}")),
            "not an HTTPS",
        ),
        ("busy.example", 429, ("Location", secure.to_owned()), "429 Too Many Requests"),
    ] {
        world.network.site(name, move |_, to| respond(to, status, &[(header.0, &header.1)], b""));
        image(world, &["pull", &format!("{name}/app")]).exits(1).says(reason);
    }
    let untrusted = world.awf().env_remove("SSL_CERT_FILE").args(["image", "pull", APP]).run();
    untrusted.exits(1).says("UnknownIssuer");
    assert!(site.requests.take().is_empty());
    assert_eq!(image(world, &["list"]).ok().stdout.lines().count(), 1);

    image(world, &["pull", APP]).ok();
    world.outside(&format!("curl -sf {plain}")).ok();
    assert_eq!(site.requests.take().len(), 5);
}

fn plain_http(world: &World) {
    for (address, reaches_http) in [([127, 0, 0, 1], true), ([203, 0, 113, 1], false)] {
        let (address, (log, openings)) = (Ipv4Addr::from(address), mpsc::channel());
        listen(address, 5000, move |mut client| {
            log.send(BufReader::new(&client).fill_buf()?.starts_with(b"GET ")).unwrap();
            respond(&mut client, 404, &[], b"")
        });
        image(world, &["pull", &format!("{address}:5000/app")]).exits(1);
        let openings: Vec<_> = openings.try_iter().collect();
        assert_eq!(openings, if reaches_http { &[false, true][..] } else { &[false] });
    }
}

fn proxy(world: &World) {
    let registry = Repository::small().serve(world, "registry.example").address;
    let (log, tunnels) = mpsc::channel();
    listen(Ipv4Addr::new(203, 0, 113, 1), 3128, move |mut client| {
        let lines = BufReader::new(&client).lines().map_while(Result::ok);
        log.send(lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>()).unwrap();
        let mut server = TcpStream::connect((registry, 443))?;
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        let (mut from, mut to) = (client.try_clone()?, server.try_clone()?);
        std::thread::spawn(move || io::copy(&mut from, &mut to));
        io::copy(&mut server, &mut client).map(drop)
    });
    let pull = |proxy, no_proxy| {
        let variables = [("HTTPS_PROXY", proxy), ("no_proxy", no_proxy)];
        world.awf().envs(variables).args(["image", "pull", APP]).run()
    };
    pull("http://203.0.113.1:3128", "other.test, example").ok();
    assert_eq!(tunnels.try_iter().count(), 0);
    pull("http://203.0.113.1:3128", "other.test").ok();
    assert_eq!(tunnels.try_recv().unwrap()[0], "CONNECT registry.example:443 HTTP/1.1");
    let refused = pull("socks5://user:hunter2@203.0.113.1", "").exits(1).says("HTTPS_PROXY must");
    assert!(!refused.stderr.contains("hunter2"));
}

fn boots(world: &World) {
    let busybox = std::fs::read("/bin/busybox").unwrap();
    let base =
        Tar::default().file_with(0o4755, "usr/bin/busybox", busybox).symlink("bin", "usr/bin");
    let link = |base: Tar, name| base.hard_link(&format!("bin/{name}"), "bin/busybox");
    let base = ["sh", "cat", "id", "ls", "stat", "wc"].into_iter().fold(base, link);
    let base =
        base.file("etc/old", "").file_with(0, "etc/shadow", "").symlink("etc/hosts", "/gone");
    let base = (0..400).fold(base, |base, n| base.file(&format!("many/-{n}"), format!("{n}\n")));
    let base = base.file("workspace/stale", "").symlink("home", "var/home").dir("tmp", 0o755);
    let tool = "#!/bin/sh\necho \"tool of the image: $FROM_IMAGE\"\n";
    let top = Tar::default().file("etc/.wh.old", "").file_with(0o755, "opt/tools/tool", tool);
    let registry = Repository::of(&[base, top]).serve(world, "registry.example");

    world.run(&["--image", APP], "true").exits(1).says(&format!("run: awf image pull {APP}"));
    assert_eq!(registry.connections.take(), [0; 0]);
    image(world, &["pull", APP]).ok();
    assert!(!registry.connections.take().is_empty());
    let script = "set -e; tool; id -u; stat -c '%a %u:%g %h' /bin/busybox /etc/shadow
        cat /many/* | wc -l; cat /many/-399; test ! -e /etc/old
        test ! -e stale; echo >/tmp/file; echo >~/file; echo made >result";
    let wanted = format!("tool of the image: a=b\n{}\n755 0:0 7\n0 0:0 1\n400\n399\n", world.uid);
    world.run(&["--image", APP], script).ok().prints(&wanted);
    assert_eq!(world.read("result"), "made\n");
    assert_eq!(registry.connections.take(), [0; 0]);
}
