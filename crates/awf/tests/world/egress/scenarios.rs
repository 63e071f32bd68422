//! Clients that ignore the proxy, and holes in the allowlist.

use super::{NO_PROXY, PRELUDE, assert_empty, assert_logged, forbidden, greeter};
use awf_testkit::mock::{listen, respond};
use awf_testkit::{Case, Run, World};
use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, TcpStream};

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("egress-transparent", transparent).namespace().qemu().real_vmms(),
        Case::new("egress-host-services", host_services).namespace().other_runtimes(),
        Case::new("egress-allowlist-holes", allowlist_holes).once().qemu(),
        Case::new("egress-parent-proxy", parent_proxy).once().qemu(),
    ]
}

fn transparent(world: &World) {
    let (ok, no) = (world.network.page("ok.test", "welcome"), forbidden(world, "no.test"));
    let git = Ipv4Addr::new(203, 0, 113, 1);
    world.network.add_name("git.test", git);
    let (_open, closed) = (greeter(world, git, 2222), greeter(world, git, 2223));
    let listed = world.network.page("listed.test", "by address").address;
    let script = format!(
        "{PRELUDE}; {NO_PROXY}
        curl -fsS https://ok.test/ http://ok.test/ http://{listed}/
        busybox nc git.test 2222 </dev/null
        fails busybox nc -w 9 git.test 2223 </dev/null
        fails curl -sS https://no.test/
        fails busybox nslookup -type=txt canary.no.test
        fails curl -sSk --connect-to ::ok.test: https://no.test/
        curl -sS -H 'Host: no.test' http://ok.test/
        fails curl -sS -m 9 http://{}/",
        no.address
    );
    let rules = format!("--allow-domains=ok.test,git.test:2222,{listed}");
    let output = world.run(&["--transparent", &rules], &script).ok();
    let output = output.prints("welcomewelcomeby addresshello from 2222");
    output.prints("deny-target-mismatch").says("--allow-domains canary.no.test,no.test");

    assert_eq!(ok.requests.take().len(), 2);
    assert_empty(&no.connections);
    assert!(closed.try_recv().is_err());
    let asked = world.network.queries.take();
    assert!(!asked.is_empty() && !asked.iter().any(|name| name.contains("no.test")), "{asked:?}");
    assert_logged(world, "DNS 403 TCP_DENIED:HIER_NONE no.test:53");
    assert_logged(world, "CONNECT 200 TCP_TUNNEL:HIER_DIRECT git.test:2222");
}

fn host_services(world: &World) {
    let (_granted, other) =
        (greeter(world, Ipv4Addr::LOCALHOST, 5432), greeter(world, Ipv4Addr::LOCALHOST, 6379));
    let peer = world.network.page("peer.test", "from the peer").address;
    let _any_port = greeter(world, peer, 7000);
    // Stands in for Docker, which knows the container by the name "mcp".
    let inspected = format!(
        r#"[{{"Config":{{}},"NetworkSettings":{{"Networks":{{"n":{{"IPAddress":"{peer}"}}}}}}}}]"#
    );
    let docker =
        format!("#!/bin/sh\ntest \"$*\" = 'container inspect -- mcp' && echo '{inspected}'");
    world.write(world.dir.join("bin/docker"), docker);
    world.admin("chmod +x bin/docker");

    let script = format!(
        "{PRELUDE}
        busybox nc host.docker.internal 5432 </dev/null
        busybox nc db 5432 </dev/null
        curl -fsS http://mcp/; curl -fsS --noproxy '*' http://mcp/
        curl -sSp -x $http_proxy telnet://mcp:7000 </dev/null
        for host in host.docker.internal localhost db; do
            fails busybox nc -w 9 $host 6379 </dev/null
            fails curl -fsS --noproxy '' http://$host:6379/
        done"
    );
    let flags = [
        "--allow-host-service-ports=5432",
        "--topology-attach=mcp",
        "--topology-attach=db=127.0.0.1:5432",
    ];
    let mut command = world.command(&flags, &script);
    command.env("PATH", format!("{}/bin:/usr/bin:/bin:/usr/sbin", world.dir.display()));
    let wanted = "hello from 5432\nhello from 5432\nfrom the peerfrom the peerhello from 7000";
    command.run().ok().prints(wanted).says("--allow-host-service-ports 6379");
    assert!(other.try_recv().is_err());
}

fn allowlist_holes(world: &World) {
    let (ok, no) = (world.network.page("ok.test", "welcome"), forbidden(world, "no.test"));
    let blocked = forbidden(world, "bad.ok.test");
    let (odd_port, loopback) =
        (greeter(world, ok.address, 81), greeter(world, Ipv4Addr::LOCALHOST, 80));
    world.network.add_name("loop.ok.test", Ipv4Addr::LOCALHOST);
    let private = Ipv4Addr::new(10, 9, 0, 1);
    world.network.add_address(private);
    world.network.site_at("db.ok.test", private, |_, to| respond(to, 200, &[], b"private"));

    let script = format!(
        "{PRELUDE}; curl -fsS https://ok.test/ https://db.ok.test/
        fails busybox nslookup -timeout=1 -retry=1 canary.no.test
        fails curl -sSk --connect-to ::ok.test: https://no.test/
        for url in canary.no.test BAD.ok.test. {} ok.test:81 loop.ok.test 0x7f.1; do
            fails curl -fsS --noproxy '' http://$url/
            fails curl -fsSp --noproxy '' http://$url/
        done",
        no.address
    );
    let flags = [
        "--allow-domains=ok.test",
        "--block-domains=bad.ok.test",
        "--allow-private-addresses=10.9.0.0/24",
    ];
    let output = world.run(&flags, &script).ok().prints("welcomeprivate");
    output.says(r#"the TLS hello names "no.test""#).says("127.0.0.1 is a loopback address");

    assert_eq!(ok.requests.take().len(), 1);
    [&no, &blocked].iter().for_each(|site| assert_empty(&site.connections));
    assert!(odd_port.try_recv().is_err() && loopback.try_recv().is_err());
    let mut asked = world.network.queries.take();
    asked.sort();
    asked.dedup();
    assert_eq!(asked, ["db.ok.test", "loop.ok.test", "ok.test"]);
    assert_logged(world, "CONNECT 403 TCP_DENIED:HIER_NONE ok.test:443");
}

fn parent_proxy(world: &World) {
    let site = world.network.page("ok.test", "welcome").address;
    let parent = Ipv4Addr::new(203, 0, 113, 8);
    let (seen, requests) = std::sync::mpsc::channel();
    listen(parent, 3128, move |mut client| {
        let lines = BufReader::new(&client).lines().map_while(Result::ok);
        let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        seen.send(head[0].clone()).unwrap();
        respond(&mut client, 200, &[], b"")?;
        if head[0].starts_with("CONNECT") {
            let server = TcpStream::connect((site, 443))?;
            std::thread::scope(|scope| {
                scope.spawn(|| std::io::copy(&mut &client, &mut &server));
                std::io::copy(&mut &server, &mut &client)
            })?;
        }
        Ok(())
    });
    let script = format!(
        "{PRELUDE}; curl -fsS https://ok.test/ http://ok.test/a
        fails curl -fsS https://no.test/; fails curl -fsS http://no.test/"
    );
    let mut command = world.command(&["--allow-domains=ok.test"], &script);
    command.env("https_proxy", format!("http://{parent}")).run().ok().prints("welcome");
    let wanted = ["CONNECT ok.test:443 HTTP/1.1", "GET http://ok.test/a HTTP/1.1"];
    assert_eq!(requests.try_iter().collect::<Vec<_>>(), wanted);
    assert_logged(world, "TCP_TUNNEL:FIRSTUP_PARENT");
}
