//! What the guest's environment and home hold.

use std::collections::BTreeMap;

use awf_credentials::{Credentials, EnvRequests, Error, Settings};

use crate::rig::{KEY, KEYS, host_env};

fn build(host: &[(&str, &str)], requests: &EnvRequests) -> Result<BTreeMap<String, String>, Error> {
    let host = host_env(host);
    let set =
        host_env(&[("HOME", "awf"), ("PATH", "awf"), ("HTTPS_PROXY", "awf"), ("NO_COLOR", "awf")]);
    let credentials = Credentials::new(Settings::default(), &host)?;
    let guest =
        credentials.guest_environment("Firecracker", set.into_iter().collect(), requests, &host)?;
    let text = |each: std::ffi::OsString| each.into_string().unwrap();
    Ok(guest.into_iter().map(|(name, value)| (text(name), text(value))).collect())
}

fn with_file(bytes: &[u8]) -> (tempfile::NamedTempFile, EnvRequests) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let env_file = Some(file.path().to_owned());
    (file, EnvRequests { env_file, ..EnvRequests::default() })
}

#[test]
fn by_default_the_guest_inherits_little() {
    let host = [
        ("TERM", "vt100"),
        ("OTEL_SERVICE_NAME", "ci"),
        ("AWS_SECRET_ACCESS_KEY", "secret"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "api-key=secret"),
    ];
    let names: Vec<_> = build(&host, &EnvRequests::default()).unwrap().into_keys().collect();
    assert_eq!(
        names,
        [
            "AWF_API_PROXY_IP",
            "HOME",
            "HTTPS_PROXY",
            "NO_COLOR",
            "OTEL_SERVICE_NAME",
            "PATH",
            "TERM"
        ]
    );
}

#[test]
fn each_key_gives_a_placeholder_and_a_base_url() {
    let host = [&KEYS[..], &[("COPILOT_MODEL", "gpt-5.4")]].concat();
    let guest = build(&host, &EnvRequests { env_all: true, ..EnvRequests::default() }).unwrap();
    let urls = [
        "OPENAI_BASE_URL",
        "ANTHROPIC_BASE_URL",
        "COPILOT_API_URL",
        "GOOGLE_GEMINI_BASE_URL",
        "GOOGLE_VERTEX_BASE_URL",
    ];
    for (name, port) in urls.into_iter().zip(10000..) {
        assert_eq!(guest[name], format!("http://172.30.0.30:{port}"));
    }
    assert_eq!(guest["CODEX_API_KEY"], "sk-placeholder-for-api-proxy");
    assert_eq!(guest["COPILOT_PROVIDER_WIRE_API"], "responses");
    assert!(!guest.contains_key("ANTHROPIC_API_KEY"));
    assert!(guest.values().all(|value| !value.contains("real-")));
}

#[test]
fn stronger_sources_win_and_exclusions_bind_them_all() {
    let (_file, mut requests) =
        with_file(b"A=file\nB=file\nOUT=file\nGH_TOKEN=file\nftp_proxy=file\nHOME=file\n");
    requests.env_all = true;
    requests.exclude_env = vec!["OUT".into(), "OPENAI_API_KEY".into()];
    let flags = [
        "C=flag=1",
        "NO_COLOR=flag",
        "HTTPS_PROXY=flag",
        "PATH=flag",
        "OUT=flag",
        "GH_TOKEN=flag",
        "OPENAI_BASE_URL=flag",
    ];
    requests.env = flags.map(Into::into).into();
    let large = "x".repeat((64 << 10) + 1);
    let host = [
        KEYS[0],
        ("B", "host"),
        ("C", "host"),
        ("HOME", "host"),
        ("OUT", "host"),
        ("GITHUB_TOKEN", "host-token"),
        ("http_proxy", "host"),
        ("SUDO_USER", "host"),
        ("AWF_AUDIT_DIR", "host"),
        ("LARGE", &large),
        ("BASH_FUNC_f%%", "()"),
    ];
    let guest = build(&host, &requests).unwrap();
    let lines: Vec<_> = guest.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let expected = [
        "A=file",
        "AWF_API_PROXY_IP=172.30.0.30",
        "B=host",
        "C=flag=1",
        "CODEX_API_KEY=sk-placeholder-for-api-proxy",
        "HOME=awf",
        "HTTPS_PROXY=flag",
        "NO_COLOR=flag",
        "OPENAI_API_KEY=sk-placeholder-for-api-proxy",
        "OPENAI_BASE_URL=http://172.30.0.30:10000",
        "PATH=awf",
    ];
    assert_eq!(lines, expected);
}

#[test]
fn a_credential_under_another_name_stops_the_run() {
    let refusal =
        "Refusing to pass a real provider credential through Firecracker guest variable COPY";
    let all = EnvRequests { env_all: true, ..EnvRequests::default() };
    let inside = format!("Bearer {KEY}!");
    for name in ["OPENAI_API_KEY", "GITHUB_TOKEN"] {
        let host = [(name, &*format!("{KEY}\n")), ("COPY", &inside)];
        assert!(build(&host, &EnvRequests::default()).is_ok());
        assert_eq!(build(&host, &all).unwrap_err().to_string(), refusal);
    }
    let flag = EnvRequests { env: vec![format!("COPY={inside}").into()], ..EnvRequests::default() };
    let (_file, from_file) = with_file(format!("COPY={inside}").as_bytes());
    for requests in [flag, from_file] {
        assert_eq!(build(&KEYS, &requests).unwrap_err().to_string(), refusal);
    }
    let as_default = EnvRequests {
        env: vec![format!("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC={KEY}").into()],
        ..EnvRequests::default()
    };
    assert!(build(&KEYS, &as_default).is_err());
    assert!(build(&[("OPENAI_API_KEY", "w")], &all).is_ok(), "a dummy key is in every other word");
}

#[test]
fn an_env_file_reads_the_same_however_it_was_saved() {
    let clean = "A=\"one\" # two \n\n# note\n  B=\nexport C=3\nnonsense\nD=é";
    let variants = [
        clean.to_owned(),
        format!("\u{feff}{clean}\n\n"),
        clean.replace('\n', "\r\n"),
        clean.replace('\n', "\r"),
    ];
    for text in variants {
        let (_file, requests) = with_file(text.as_bytes());
        let guest = build(&[], &requests).unwrap();
        let read = ["A", "B", "C", "D"].map(|name| guest.get(name).map(String::as_str));
        assert_eq!(read, [Some("\"one\" # two"), Some(""), None, Some("é")], "{text:?}");
    }
}

#[test]
fn bad_requests_are_errors_that_quote_no_value() {
    let flag = EnvRequests { env: vec!["A=1".into(), KEY.into()], ..EnvRequests::default() };
    assert!(
        build(&[], &flag).unwrap_err().to_string().starts_with("--env number 2 is not NAME=value")
    );
    let (_file, utf16) = with_file(b"\xff\xfeA\0=\0b\0");
    let endless = EnvRequests { env_file: Some("/dev/zero".into()), ..EnvRequests::default() };
    for (requests, cause) in [(utf16, "save it as UTF-8"), (endless, "over 1 MiB")] {
        let error = build(&[], &requests).unwrap_err();
        assert!(std::error::Error::source(&error).unwrap().to_string().contains(cause));
    }
}

#[test]
fn the_home_is_seeded_only_for_providers_with_a_key() {
    assert_eq!(Credentials::default().home_files(), []);
    let files = Credentials::new(Settings::default(), &host_env(&KEYS)).unwrap().home_files();
    let texts: Vec<_> = files.iter().map(|file| String::from_utf8_lossy(&file.bytes)).collect();
    assert!(
        texts[0].contains(r#"base_url = "http://172.30.0.30:10000""#)
            && texts[1].contains("gemini-api-key")
    );
    assert!(!texts.concat().contains("real-"));
}

#[test]
fn a_command_line_can_be_recorded_without_its_secrets() {
    let credentials = Credentials::new(Settings::default(), &host_env(&KEYS)).unwrap();
    assert_eq!(credentials.redact("curl -u é:real-gemini-key"), "curl -u é:***************");
}
