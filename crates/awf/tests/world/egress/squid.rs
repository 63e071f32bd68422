//! The same verdicts as Squid, on generated plain-domain rules and names.

use awf_testkit::{Case, World, eventually};
use std::net::TcpStream;

const POLICIES: usize = 12;
const NAMES: usize = 150;
/// Chosen so that one label is often the start or the end of another.
const LABELS: [&str; 7] = ["a", "b", "ab", "a-b", "b1", "A", "test"];

/// Prints the status of each request line in the file `requests`.
const ASK: &str = "import socket, sys
for line in open('requests'):
    with socket.create_connection((sys.argv[1], int(sys.argv[2]))) as proxy:
        proxy.sendall(line.strip().encode() + b' HTTP/1.0\\r\\n\\r\\n')
        print(proxy.makefile().readline().split()[1])";

pub fn cases() -> Vec<Case> {
    vec![Case::new("egress-agrees-with-squid", differential).once()]
}

fn name(random: &mut fastrand::Rng, most_labels: usize) -> String {
    let labels = (0..random.usize(1..=most_labels)).map(|_| random.choice(LABELS).unwrap());
    labels.collect::<Vec<_>>().join(".") + ".test"
}

fn request(random: &mut fastrand::Rng) -> String {
    let host = name(random, 3) + random.choice(["", "", "", "", ".", ".a", "a"]).unwrap();
    let port = random.choice([80, 80, 443, 443, 443, 22, 8080]).unwrap();
    if random.bool() {
        format!("CONNECT {host}:{port}")
    } else {
        format!("GET http://{host}:{port}/")
    }
}

fn differential(world: &World) {
    let mut random = fastrand::Rng::with_seed(7);
    let mut rules = |most: usize| -> Vec<String> {
        let rule = |_| random.choice(["", "."]).unwrap().to_owned() + &name(&mut random, 2);
        (0..most).map(rule).collect()
    };
    let policies: Vec<_> = (1..=POLICIES).map(|size| (rules(size), rules(size / 2))).collect();

    // One Squid holds every policy, each behind a port of its own.
    let mut config = "cache deny all\naccess_log none\ncache_log /dev/null\npid_filename none
        pinger_enable off\nvisible_hostname squid\nacl web port 80 443\nhttp_access deny !web\n"
        .to_owned();
    for (port, (allow, block)) in (4000..).zip(&policies) {
        config += &format!("http_port 127.0.0.1:{port}\nacl on{port} localport {port}\n");
        let entries =
            block.iter().map(|rule| ("deny", rule)).chain(allow.iter().map(|r| ("allow", r)));
        for (index, (action, rule)) in entries.enumerate() {
            let (acl, domain) = (format!("rule{port}_{index}"), rule.trim_start_matches('.'));
            config +=
                &format!("acl {acl} dstdomain -n .{domain}\nhttp_access {action} on{port} {acl}\n");
        }
    }
    let config = world.write(world.dir.join("squid.conf"), config + "http_access deny all\n");
    world.admin("mount -t tmpfs tmpfs /dev/shm");
    let mut squid = world.program("squid").arg("-Nf").arg(config).spawn().unwrap();
    world.write("ask.py", ASK);

    let mut allowed = 0;
    for (port, (allow, block)) in (4000..).zip(&policies) {
        let requests: Vec<String> = (0..NAMES).map(|_| request(&mut random)).collect();
        world.write("requests", requests.join("\n"));
        eventually(|| TcpStream::connect(("127.0.0.1", port)).map_err(|error| error.to_string()));
        let theirs =
            world.outside(&format!("/usr/bin/python3 ask.py 127.0.0.1 {port}")).ok().stdout;
        let flags = ["--allow-domains", &allow.join(","), "--block-domains", &block.join(",")];
        let ours = world.run(&flags, "/usr/bin/python3 ask.py 172.30.0.10 3128").ok().stdout;
        assert_eq!((ours.lines().count(), theirs.lines().count()), (NAMES, NAMES));
        // None of the names resolves, so what is allowed fails with one 5xx status or another.
        for ((request, ours), theirs) in requests.iter().zip(ours.lines()).zip(theirs.lines()) {
            let theirs = if theirs.starts_with('5') { "503" } else { theirs };
            assert_eq!(ours, theirs, "{request} under {flags:?}");
        }
        allowed += ours.matches("503").count();
    }
    println!("{allowed} of {} requests were allowed", POLICIES * NAMES);
    assert!(allowed > NAMES && allowed < (POLICIES - 1) * NAMES, "{allowed}");
    squid.kill().unwrap();
    squid.wait().unwrap();
}
