//! The gateway's policy and logs, through the `awf` binary and real clients.

mod clients;
mod logs;
mod scenarios;
mod settings;
mod squid;
mod streams;

use awf_testkit::mock::{Log, Site, listen};
use awf_testkit::{Case, World, eventually};
use std::io::Write;
use std::net::Ipv4Addr;
use std::sync::mpsc::{Receiver, channel};

const NO_PROXY: &str = "unset http_proxy https_proxy HTTP_PROXY HTTPS_PROXY JAVA_TOOL_OPTIONS";
/// Stops at the first failure. `fails` is for a command that exists, runs and is refused.
const PRELUDE: &str = r#"set -e; fails() { "$@" && exit 9 || test $? != 127; }"#;

pub fn cases() -> Vec<Case> {
    let cases = [clients::cases(), scenarios::cases(), streams::cases(), settings::cases()];
    cases.into_iter().flatten().chain(logs::cases()).chain(squid::cases()).collect()
}

/// A site that the guest must not reach, after showing that the host can.
fn forbidden(world: &World, name: &str) -> Site {
    let site = world.network.page(name, "hidden");
    world.outside(&format!("curl -fsS https://{name}/")).ok().prints("hidden");
    site.connections.take();
    world.network.queries.take();
    site
}

/// A server that speaks first, shown to work from the host. It reports each later visitor.
fn greeter(world: &World, address: Ipv4Addr, port: u16) -> Receiver<()> {
    let (visited, visits) = channel();
    listen(address, port, move |mut stream| {
        let _ = visited.send(());
        writeln!(stream, "hello from {port}")
    });
    world.outside(&format!("cat </dev/tcp/{address}/{port}")).ok().prints("hello");
    visits.recv().unwrap();
    visits
}

#[track_caller]
fn assert_empty<T: Clone + std::fmt::Debug>(log: &Log<T>) {
    let seen = log.take();
    assert!(seen.is_empty(), "{seen:?}");
}

#[track_caller]
fn assert_logged(world: &World, text: &str) {
    eventually(|| match world.read(world.logs.join("access.log")) {
        log if log.contains(text) => Ok(()),
        log => Err(format!("wanted {text:?} in\n{log}")),
    });
}
