//! Streams pass as they are written, whether tunnelled, forwarded or intercepted.

use super::PRELUDE;
use awf_testkit::mock::respond;
use awf_testkit::{Case, Run, World, eventually};
use std::sync::Barrier;

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("egress-streams", |world| streams(world, &[])).once().qemu(),
        Case::new("egress-streams-bumped", |world| streams(world, &["--ssl-bump"])).once().qemu(),
        Case::new("egress-http2-bumped", http2).once(),
    ]
}

fn streams(world: &World, flags: &[&str]) {
    let (acknowledged, all_open, idle_enough) =
        (Barrier::new(2), Barrier::new(50), Barrier::new(2));
    world.network.site("ok.test", move |request, to| {
        let (gate, status) = match request.path.as_str() {
            "/events" => (&acknowledged, "200 OK"),
            "/socket" => {
                (&idle_enough, "101 Switching\r\nConnection: Upgrade\r\nUpgrade: websocket")
            }
            "/acknowledge" | "/wake" => {
                if request.path == "/wake" { &idle_enough } else { &acknowledged }.wait();
                return respond(to, 200, &[], b"");
            }
            _ => (&all_open, "200 OK"),
        };
        write!(to, "HTTP/1.1 {status}\r\n\r\none\n")?;
        to.flush()?;
        gate.wait();
        writeln!(to, "two")
    });
    let script = format!(
        r#"{PRELUDE}; cd /tmp
        curl -sSN --http1.1 -H 'Connection: Upgrade' -H 'Upgrade: websocket' https://ok.test/socket >socket &
        for scheme in http https; do
            curl -fsSN $scheme://ok.test/events |
                {{ read -r first; curl -fsS http://ok.test/acknowledge; echo $scheme $first $(cat); }}
        done
        curl -fs --parallel --parallel-max 50 'https://ok.test/[1-50]' | grep -c two
        curl -fsS http://ok.test/wake; wait; echo socket $(cat socket)"#
    );
    let script = match flags.is_empty() {
        true => script.replace("--parallel ", "--parallel --parallel-immediate "),
        false => script,
    };
    let output = world.run(&[&["--allow-domains=ok.test"], flags].concat(), &script).ok();
    assert_eq!(output.stdout, "http one two\nhttps one two\n50\nsocket one two\n");
}

/// Each side of an intercepted connection picks its own version.
fn http2(world: &World) {
    let address = [203, 0, 113, 2].into();
    world.network.add_name("ok.test", address);
    let (certificate, key) = world.network.certificate("ok.test");
    world.write(world.dir.join("tls.pem"), certificate + &key);
    let config = format!(
        r#"master_process off; pid nginx.pid; events {{}} http {{ access_log off; client_max_body_size 0;
            server {{ listen {address}:443 ssl http2; ssl_certificate tls.pem; ssl_certificate_key tls.pem;
                root www; dav_methods PUT; client_body_temp_path www;
                location = / {{ return 200 "$server_protocol $host $http_cookie "; }} }} }}"#
    );
    world.write(world.dir.join("nginx.conf"), config);
    world.admin("mkdir www; nginx -p $PWD -c nginx.conf -e nginx.log >/dev/null 2>&1");
    eventually(|| match world.program("curl").arg("https://ok.test/").run() {
        output if output.stdout.starts_with("HTTP/2") => Ok(()),
        output => Err(output.to_string()),
    });
    let script = format!(
        r#"{PRELUDE}; cd /tmp; head -c 5M /dev/urandom >big
        for version in --http2 --http1.1; do
            curl -fsS $version -b 'a=1; b=2' -w '%{{http_version}}\n' https://ok.test/
            curl -fsS $version -T big https://ok.test/big$version
            curl -fsS $version https://ok.test/big$version | cmp - big
        done
        curl -sS --http2 -H 'Host: no.test' https://ok.test/"#
    );
    let output = world.run(&["--allow-domains=ok.test", "--ssl-bump"], &script).ok();
    let output = output.prints("HTTP/2.0 ok.test a=1; b=2 2\nHTTP/2.0 ok.test a=1; b=2 1.1\n");
    output.prints("deny-target-mismatch");
}
