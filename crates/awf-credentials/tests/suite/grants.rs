//! `--secret NAME@host`.

use std::ffi::OsStr;

use awf_credentials::{Credentials, EnvRequests, Error, Settings};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderMap, HeaderName};
use http_body_util::BodyExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

use crate::rig::{answer, host_env};

const TOKEN: &str = "ghp_Real0123456789Token0123456789Real012";

fn lend(grants: &[&str], variables: &[(&str, &str)]) -> Result<Credentials, Error> {
    let secrets = grants.iter().map(ToString::to_string).collect();
    Credentials::new(Settings { secrets, ..Settings::default() }, &host_env(variables))
}

fn placeholder(credentials: &Credentials, name: &str) -> String {
    let guest =
        credentials.guest_environment("Test", vec![], &EnvRequests::default(), &host_env(&[]));
    guest.unwrap()[OsStr::new(name)].to_str().unwrap().to_owned()
}

fn basic(pair: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(pair))
}

#[test]
fn a_placeholder_is_shaped_like_its_secret() {
    let uuid = "123e4567-e89b-12d3-a456-426614174000";
    let credentials = lend(&["A@a.test", "B@a.test"], &[("A", TOKEN), ("B", uuid)]).unwrap();
    let (token, other) = (placeholder(&credentials, "A"), placeholder(&credentials, "B"));
    assert!(token != TOKEN && token.len() == TOKEN.len() && token.starts_with("ghp_"), "{token}");
    let shape = |text: &str| text.replace(|each: char| each.is_ascii_hexdigit(), "h");
    assert!(other != uuid && shape(&other) == shape(uuid), "{other}");
}

#[test]
fn a_placeholder_becomes_real_only_as_a_credential_for_its_hosts() {
    let variables = [("A", TOKEN), ("B", "another-secret")];
    let credentials = lend(&["A@Git.test,api.test:8443", "B@b.test"], &variables).unwrap();
    let (grants, fake) = (credentials.grants(), placeholder(&credentials, "A"));
    type Form = fn(&str) -> String;
    let cases: [(&str, u16, &str, Form, bool); 12] = [
        ("git.test", 443, "authorization", |key| format!("Bearer {key}"), true),
        ("GIT.test.", 443, "authorization", |key| format!("token {key}"), true),
        ("git.test", 443, "authorization", |key| basic(&format!("user:{key}")), true),
        ("git.test", 443, "authorization", |key| basic(&format!("{key}:")), true),
        ("api.test", 8443, "private-token", str::to_owned, true),
        ("api.test", 443, "authorization", str::to_owned, false),
        ("sub.git.test", 443, "authorization", str::to_owned, false),
        ("b.test", 443, "authorization", str::to_owned, false),
        ("git.test", 443, "user-agent", str::to_owned, false),
        ("git.test", 443, "cookie", str::to_owned, false),
        ("git.test", 443, "authorization", |key| format!("Bearer padding{key}"), false),
        ("git.test", 443, "authorization", |key| format!("padding {key}"), false),
    ];
    for (host, port, name, form, is_real) in cases {
        let mut headers = HeaderMap::new();
        headers.insert(HeaderName::from_static(name), form(&fake).parse().unwrap());
        headers.insert("range", "bytes=0-9".parse().unwrap());
        grants.authorize(host, port, &mut headers);
        assert_eq!(headers[name], form(if is_real { TOKEN } else { &fake }), "{host} {name}");
        assert_eq!(headers.contains_key("range"), !is_real);
        assert!(!format!("{headers:?}").contains(TOKEN));
    }
    assert!(grants.intercepts("b.test", 443) && !grants.intercepts("c.test", 443));
}

#[tokio::test]
async fn an_echo_comes_back_as_the_placeholder() {
    let credentials = lend(&["A@git.test"], &[("A", TOKEN)]).unwrap();
    let name = format!("x-{TOKEN}");
    let echo = answer(200, &[("x-sent", &basic(&format!("me:{TOKEN}"))), (&name, "1")], TOKEN);
    let (head, body) = credentials.grants().scrub(echo).unwrap().into_parts();
    let fake = placeholder(&credentials, "A");
    assert_eq!(body.collect().await.unwrap().to_bytes(), fake);
    assert_eq!(head.headers.len(), 1);
    let whole_groups = basic(&format!("me:{fake}")).len() - 4;
    assert_eq!(
        head.headers["x-sent"].to_str().unwrap()[..whole_groups],
        basic(&format!("me:{fake}"))[..whole_groups]
    );
}

#[tokio::test]
async fn an_echo_on_a_websocket_is_scrubbed_across_its_fragments() {
    let credentials = lend(&["A@git.test"], &[("A", TOKEN)]).unwrap();
    let ((mut guest, near), (far, mut server)) = (duplex(1024), duplex(1024));
    let grants = credentials.grants();
    tokio::spawn(async move { grants.relay_websocket(near, far).await });
    let (first, last) = TOKEN.as_bytes().split_at(20);
    server.write_all(&[&[0x01, 20], first, &[0x80, 20], last].concat()).await.unwrap();
    let mut frame = [0; 42];
    guest.read_exact(&mut frame).await.unwrap();
    assert_eq!(frame[..], [&[0x81, 40], placeholder(&credentials, "A").as_bytes()].concat());
}

#[test]
fn git_offers_the_placeholder_to_the_granted_host_alone() {
    let credentials = lend(&["A@git.test"], &[("A", TOKEN)]).unwrap();
    let set = [
        ("GIT_CONFIG_COUNT", "1"),
        ("GIT_CONFIG_KEY_0", "core.askPass"),
        ("GIT_CONFIG_VALUE_0", "echo"),
        ("GIT_CONFIG_NOSYSTEM", "1"),
    ];
    let set = host_env(&set).into_iter().collect();
    let guest = credentials
        .guest_environment("Test", set, &EnvRequests::default(), &host_env(&[]))
        .unwrap();
    for (host, is_offered) in [("git.test", true), ("other.test", false)] {
        let script = format!("echo url=https://{host}/repo | git credential fill");
        let mut shell = std::process::Command::new("/bin/sh");
        let output =
            shell.args(["-c", &script]).current_dir("/").env_clear().envs(&guest).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        let password = format!("password={}\n", placeholder(&credentials, "A"));
        assert_eq!(String::from_utf8(output.stdout).unwrap().contains(&password), is_offered);
    }
}

#[test]
fn a_bad_grant_is_explained_without_its_value() {
    let variables = [
        ("A", TOKEN),
        ("SHORT", "abc"),
        ("LINES", "first line\nsecond"),
        ("OPENAI_API_KEY", TOKEN),
    ];
    let cases = [
        (TOKEN, "it has no @"),
        (&format!("{TOKEN}@git.test"), "leave out the $"),
        ("A=b@git.test", "not a variable's name"),
        ("A@", "not one exact HTTPS host"),
        ("A@*.git.test", "not one exact HTTPS host"),
        ("A@http://git.test", "not one exact HTTPS host"),
        ("A@git.test/org", "not one exact HTTPS host"),
        ("ABSENT@git.test", "$ABSENT, which is unset"),
        ("SHORT@git.test", "under 8 characters"),
        ("LINES@git.test", "one line"),
        ("OPENAI_API_KEY@git.test", "already handles"),
    ];
    for (grant, expected) in cases {
        let error = lend(&[grant], &variables).err().unwrap().to_string();
        assert!(error.contains(expected) && !error.contains(TOKEN), "{error}");
    }
}

#[test]
fn a_host_is_known_by_its_canonical_spelling() {
    let grants = lend(&["A@[2001:DB8:0::1]"], &[("A", TOKEN)]).unwrap().grants();
    assert!(grants.intercepts("2001:db8::1", 443));
    assert!(!grants.intercepts("2001:db8::2", 443));
}

#[tokio::test]
async fn websockets_share_a_bounded_memory() {
    let grants = lend(&["A@git.test"], &[("A", TOKEN)]).unwrap().grants();
    let open = || {
        let ((guest, near), (far, server)) = (duplex(1 << 16), duplex(1 << 16));
        let grants = grants.clone();
        tokio::spawn(async move { grants.relay_websocket(near, far).await });
        (guest, server)
    };
    let mut idle: Vec<_> = (0..50).map(|_| open()).collect();
    // Most of a masked frame of 16 MiB.
    let unfinished = [&[0x82, 0xff], &(16u64 << 20).to_be_bytes()[..], &vec![0; 15 << 20]].concat();
    let mut large = Vec::new();
    for has_room in [true, true, true, true, false] {
        let (mut guest, server) = open();
        assert_eq!(guest.write_all(&unfinished).await.is_ok(), has_room);
        large.push((guest, server));
    }
    for (guest, server) in &mut idle {
        server.write_all(b"\x81\x01a").await.unwrap();
        assert_eq!(guest.read_u8().await.unwrap(), 0x81);
    }

    let (guest, mut server) = large.remove(0);
    drop(guest);
    server.read_to_end(&mut Vec::new()).await.unwrap();
    assert!(open().0.write_all(&unfinished).await.is_ok(), "a closed socket frees its memory");
}
