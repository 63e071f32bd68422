//! A long run with many open connections. Memory and descriptors must stay level.

use crate::row;
use awf_testkit::mock::listen;
use awf_testkit::{Case, Run, World};
use std::fs;
use std::time::Duration;

/// Each round passes a message through every tunnel, and replaces one in twenty.
const CLIENT: &str = r"import select, socket, sys
def tunnel():
    link = socket.create_connection(('172.30.0.10', 3128))
    link.sendall(b'CONNECT echo.test:7 HTTP/1.1\r\n\r\n')
    assert b' 200 ' in link.recv(999)
    return link
links = [tunnel() for _ in range(1000)]
print('ready', flush=True)
while not select.select([0], [], [], 1)[0]:
    for link in links:
        link.sendall(b'\0' * 4096)
        assert len(link.recv(4096, socket.MSG_WAITALL)) == 4096
    links = links[50:] + [tunnel() for _ in range(50)]";

pub fn cases() -> Vec<Case> {
    vec![Case::new("soak", soak).once()]
}

/// `AWF_BENCH_SOAK_MINUTES` sets its length.
fn soak(world: &World) {
    let minutes = std::env::var("AWF_BENCH_SOAK_MINUTES").map_or(1, |text| text.parse().unwrap());
    awf_sys::process::raise_file_limit().unwrap();
    let address = [203, 0, 113, 7].into();
    world.network.add_name("echo.test", address);
    listen(address, 7, |stream| std::io::copy(&mut &stream, &mut &stream).map(drop));
    world.write("client.py", CLIENT);
    let script = "ulimit -n hard; python3 client.py";
    let live = world.command(&["--allow-domains=echo.test:7"], script).start();
    let sample = |_| {
        std::thread::sleep(Duration::from_secs(3 * minutes));
        let processes = world.processes().into_iter().filter(|(_, name)| name.starts_with("awf"));
        let open = |(pid, _)| fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count() as f64;
        [crate::launch::megabytes(world), processes.map(open).sum()]
    };
    let samples: Vec<_> = (0..20).map(sample).collect();
    live.finish().ok();
    for (index, what) in ["memory in MB", "descriptors"].into_iter().enumerate() {
        let peak = |part: &[[f64; 2]]| part.iter().map(|sample| sample[index]).fold(0.0, f64::max);
        let (early, late) = (peak(&samples[..5]), peak(&samples[15..]));
        let work = format!("1,000 busy tunnels for {minutes} min: {what}, last quarter");
        row(
            &work,
            format!("{late:.0}"),
            format!("First quarter: {early:.0}"),
            late / early,
            "flat",
        );
    }
}
