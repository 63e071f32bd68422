//! Git over HTTP, for a mock site.

use awf_testkit::mock::{Connection, Request, respond};
use std::io::{self, Write};
use std::path::Path;
use std::process::{Command, Stdio};

pub fn http_backend(root: &Path, request: &Request, to: &mut dyn Connection) -> io::Result<()> {
    let (path, query) = request.path.split_once('?').unwrap_or((&request.path, ""));
    let mut git = Command::new("git");
    git.arg("http-backend").env("GIT_PROJECT_ROOT", root).env("HOME", root);
    git.envs([
        ("GIT_HTTP_EXPORT_ALL", "1"),
        ("REMOTE_USER", "guest"),
        ("REQUEST_METHOD", &request.method),
    ]);
    git.envs([("PATH_INFO", path), ("QUERY_STRING", query)]);
    git.env("CONTENT_TYPE", request.header("content-type").unwrap_or_default());
    let owner = std::os::unix::fs::MetadataExt::uid(&root.metadata()?);
    std::os::unix::process::CommandExt::uid(&mut git, owner);
    let mut git = git.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    git.stdin.take().unwrap().write_all(&request.body)?;
    let output = git.wait_with_output()?.stdout;
    let end = output.windows(4).position(|bytes| bytes == b"\r\n\r\n").unwrap();
    let head = String::from_utf8_lossy(&output[..end]);
    let headers: Vec<_> = head.lines().filter_map(|line| line.split_once(": ")).collect();
    respond(to, 200, &headers, &output[end + 4..])
}
