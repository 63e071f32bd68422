//! What git's settings mean for us: which are harmless, which are secret, and which run files.

use std::path::{Path, PathBuf};

use super::MAX_FILE_BYTES;
use super::config::{self, Key, Setting};
use super::layout::{Layout, own_setting};
use crate::path::{from_bytes, normalize};
use crate::record::Setup;
use crate::trees::read_anywhere;

pub(super) const MAX_CONFIG_BYTES: u64 = 4 << 20;
const SYSTEM_FILE: &str = "/etc/gitconfig";
/// Git's own limit.
const MAX_INCLUDE_DEPTH: usize = 10;

/// Settings about the person and their habits, which the guest inherits from the global file.
/// Each row is a section, with `.*` if it has subsections, and its names.
const PREFERENCES: &[(&str, &str)] = &[
    ("user", "name email useconfigonly"),
    ("author", "name email"),
    ("committer", "name email"),
    ("init", "defaultbranch"),
    ("core", "autocrlf eol safecrlf quotepath abbrev commentchar whitespace"),
    ("branch", "autosetupmerge autosetuprebase sort"),
    ("pull", "rebase ff"),
    ("push", "default autosetupremote followtags"),
    ("fetch", "prune prunetags"),
    ("merge", "ff conflictstyle"),
    ("rebase", "autosquash autostash updaterefs"),
    ("diff", "algorithm renames"),
    ("rerere", "enabled autoupdate"),
    ("color", "ui"),
    ("advice", "detachedhead defaultbranchname"),
];

/// Settings that describe a repository and can neither run nor read anything.
const DESCRIPTIONS: &[(&str, &str)] = &[
    ("core", "repositoryformatversion filemode bare logallrefupdates ignorecase precomposeunicode"),
    ("core", "symlinks sparsecheckout sparsecheckoutcone untrackedcache compression longpaths"),
    ("extensions", "objectformat refstorage worktreeconfig relativeworktrees"),
    ("index", "sparse version"),
    (
        "remote.*",
        "fetch push tagopt prune prunetags mirror promisor partialclonefilter gh-resolved",
    ),
    ("branch.*", "merge rebase description vscode-merge-base gh-merge-base"),
    ("submodule", "active"),
    ("submodule.*", "active branch"),
    ("commit", "gpgsign"),
    ("tag", "gpgsign"),
    ("gc", "auto"),
    ("maintenance", "auto"),
    ("lfs", "repositoryformatversion"),
];

/// Settings that hold the name or address of a remote.
const ADDRESSES: &[(&str, &str)] = &[
    ("remote.*", "url pushurl"),
    ("remote", "pushdefault"),
    ("branch.*", "remote pushremote"),
    ("submodule.*", "url"),
];

fn is_listed(table: &[(&str, &str)], key: &Key) -> bool {
    table.iter().any(|(section, names)| {
        let section = match key.subsection {
            Some(_) => section.strip_suffix(".*"),
            None => Some(*section),
        };
        section == Some(&key.section) && names.split(' ').any(|name| name == key.name)
    })
}

/// Whether a guest may give a repository this setting. `core.worktree` is not decided here.
pub(super) fn is_allowed(setting: &Setting) -> bool {
    let (key, value) = (&setting.key, setting.text());
    let like_an_option = |text: &[u8]| text.starts_with(b"-");
    if key.subsection.as_deref().is_some_and(like_an_option) {
        return false;
    }
    if is_address(key) {
        return is_plain_address(value);
    }
    if key.is("submodule", "update") {
        return matches!(value, b"checkout" | b"rebase" | b"merge" | b"none");
    }
    let takes_dashes = matches!(key.name.as_str(), "tagopt" | "description" | "whitespace");
    (is_listed(PREFERENCES, key) || is_listed(DESCRIPTIONS, key))
        && (takes_dashes || !like_an_option(value))
}

/// These would change what git sees of a work tree that it has, or make it fetch unasked. The index
/// is checked under one object format, and the refs in one format too.
const FOR_NEW_REPOSITORIES: &[(&str, &str)] = &[
    (
        "core",
        "filemode bare ignorecase precomposeunicode symlinks sparsecheckout sparsecheckoutcone",
    ),
    ("extensions", "objectformat refstorage"),
    ("index", "sparse"),
    ("remote.*", "promisor partialclonefilter"),
];

pub(super) fn is_for_new_repositories(setting: &Setting) -> bool {
    is_listed(FOR_NEW_REPOSITORIES, &setting.key) || fetches_replacements(setting)
}

/// Whether it has a fetch write to `refs/replace`.
fn fetches_replacements(setting: &Setting) -> bool {
    const REPLACEMENTS: &[u8] = b"refs/replace/";
    let target = setting.text().splitn(2, |&byte| byte == b':').nth(1).unwrap_or(b"none");
    let start = target.split(|&byte| byte == b'*').next().unwrap_or_default();
    setting.key.is("remote", "fetch")
        && (start.starts_with(REPLACEMENTS) || REPLACEMENTS.starts_with(start))
}

pub(super) fn is_address(key: &Key) -> bool {
    is_listed(ADDRESSES, key)
}

/// An address that git reaches by itself. Any other scheme names a helper program.
fn is_plain_address(address: &[u8]) -> bool {
    let Ok(address) = str::from_utf8(address) else { return false };
    let (scheme, rest) = address.split_once("://").unwrap_or(("file", address));
    let host = rest.split('/').next().unwrap_or_default();
    let is_host_character = |c: char| c.is_alphanumeric() || " .-_~@:[]%+=".contains(c);
    matches!(scheme, "https" | "http" | "ssh" | "git" | "file")
        && !address.contains(char::is_control)
        && (scheme != "file" || !host.contains("::"))
        && host.chars().all(is_host_character)
        && !host.split(['@', '[']).any(|part| part.starts_with('-'))
}

/// Whether every setting in the file is on the allowlist.
pub(crate) fn is_plain_config(text: &[u8]) -> bool {
    config::parse(text).is_some_and(|settings| settings.iter().all(is_allowed))
}

/// The settings as a guest may see them.
pub(super) fn without_secrets(settings: &[Setting]) -> Vec<Setting> {
    let public = settings.iter().filter(|setting| !is_secret(&setting.key));
    let cleaned = |setting: &Setting| Setting {
        value: setting.value.as_deref().map(without_logins),
        ..setting.clone()
    };
    public.map(cleaned).collect()
}

/// Whether the value holds a login, which the guest did not see.
pub(super) fn has_login(setting: &Setting) -> bool {
    without_logins(setting.text()) != setting.text()
}

fn is_secret(key: &Key) -> bool {
    const WORDS: [&str; 7] =
        ["extraheader", "token", "password", "secret", "apikey", "api-key", "oauth"];
    key.section == "credential"
        || key.name.ends_with("pass")
        || WORDS.iter().any(|word| key.name.contains(word))
        || key.subsection.as_ref().is_some_and(|name| without_logins(name) != *name)
        || (key.name == "proxy" && matches!(key.section.as_str(), "http" | "https" | "remote"))
}

/// `text` without the user and password of any URL in it. A bare SSH user name is no secret.
pub(super) fn without_logins(mut text: &[u8]) -> Vec<u8> {
    let mut cleaned = Vec::new();
    while let Some(mark) = text.windows(3).position(|window| window == b"://") {
        let (head, rest) = text.split_at(mark + 3);
        let authority = rest.split(|byte| *byte == b'/' || byte.is_ascii_whitespace()).next();
        let login =
            authority.and_then(|authority| authority.iter().rposition(|&byte| byte == b'@'));
        let secret = login.filter(|&end| !head.ends_with(b"ssh://") || rest[..end].contains(&b':'));
        cleaned.extend(head);
        text = &rest[secret.map_or(0, |end| end + 1)..];
    }
    [&cleaned, text].concat()
}

/// The file that a setting in `file` includes, whatever its condition.
pub(super) fn included(file: &Path, setting: &Setting, home: Option<&Path>) -> Option<PathBuf> {
    let key = &setting.key;
    (key.is("include", "path") || key.is("includeif", "path")).then_some(())?;
    Some(normalize(&file.parent()?.join(expand(setting.text(), home)?)))
}

/// The path that a setting names. Git takes off a leading `:(optional)`, and fills in a `~`.
fn expand(path: &[u8], home: Option<&Path>) -> Option<PathBuf> {
    let path = path.strip_prefix(b":(optional)").unwrap_or(path);
    let Some(rest) = path.strip_prefix(b"~") else { return Some(from_bytes(path).to_owned()) };
    let mut parts = rest.splitn(2, |&byte| byte == b'/');
    let home = match parts.next()? {
        b"" => home?.to_owned(),
        user => awf_sys::caller::home_of(user)?,
    };
    Some(home.join(from_bytes(parts.next().unwrap_or_default())))
}

/// The ignore file of the caller's own that git reads for every repository.
pub(crate) fn global_excludes_file(home: &Path, xdg_config_home: Option<&Path>) -> Option<PathBuf> {
    let settings = global(home, xdg_config_home);
    match settings.iter().rfind(|setting| setting.key.is("core", "excludesfile")) {
        Some(setting) => expand(setting.text(), Some(home)),
        None => Some(global_files(home, xdg_config_home)[0].with_file_name("ignore")),
    }
}

/// The same, unless this repository names another.
pub(crate) fn excludes_file(layout: &Layout, setup: &Setup) -> Option<PathBuf> {
    let file = match own_setting(&layout.common, "core", "excludesfile") {
        Some(setting) => expand(setting.text(), setup.home.as_deref())?,
        None => setup.global_excludes.clone()?.0,
    };
    Some(layout.work_tree.join(file))
}

/// The files and directories that a repository's settings make git run or read as settings.
/// A relative one counts from the root of whichever work tree git runs in.
pub(crate) fn files_run_by(git_directory: &Path, home: Option<&Path>) -> Vec<PathBuf> {
    files_named_in(["config", "config.worktree"].map(|name| git_directory.join(name)).into(), home)
}

/// Like [`files_run_by`], for the system's and the caller's global settings. Their own files are among them.
pub(crate) fn files_run_globally(home: &Path, xdg_config_home: Option<&Path>) -> Vec<PathBuf> {
    let mut files = global_files(home, xdg_config_home).to_vec();
    files.push(SYSTEM_FILE.into());
    [files_named_in(files.clone(), Some(home)), files].concat()
}

fn files_named_in(mut queue: Vec<PathBuf>, home: Option<&Path>) -> Vec<PathBuf> {
    let (mut found, mut seen) = (Vec::new(), Vec::new());
    while let Some(file) = queue.pop() {
        let text = read_anywhere(&file, MAX_FILE_BYTES);
        for setting in text.and_then(|text| config::parse(&text)).unwrap_or_default() {
            if let Some(path) = included(&file, &setting, home).filter(|path| !seen.contains(path))
            {
                seen.push(path.clone());
                queue.push(path);
            } else if names_hooks(&setting.key) && !setting.text().is_empty() {
                found.extend(expand(setting.text(), home));
            } else if is_command(&setting) {
                found.extend(scripts_in(setting.text(), home));
            }
        }
    }
    found.extend(seen);
    found
}

fn names_hooks(key: &Key) -> bool {
    key.is("core", "hookspath") || key.is("init", "templatedir")
}

fn is_command(setting: &Setting) -> bool {
    const COMMANDS: &str = "fsmonitor editor pager askpass gitproxy external textconv clean smudge \
        process driver program helper uploadpack receivepack difffilter";
    let key = &setting.key;
    key.section == "pager"
        || (matches!(key.section.as_str(), "alias" | "submodule")
            && setting.text().starts_with(b"!"))
        || ["command", "cmd", "hook"].iter().any(|ending| key.name.ends_with(ending))
        || key.section.ends_with("tool") && key.name == "path"
        || COMMANDS.split(' ').any(|name| name == key.name)
}

/// The words of a shell command that may name a file.
fn scripts_in(command: &[u8], home: Option<&Path>) -> Vec<PathBuf> {
    let command = command.strip_prefix(b":(optional)").unwrap_or(command);
    let words = command.split(|byte| b" \t\n\"'!;&|()=".contains(byte));
    let is_script = |word: &&[u8]| {
        let is_name = word.last().is_some_and(u8::is_ascii_alphanumeric);
        is_name && word.iter().any(|byte| matches!(byte, b'/' | b'.'))
    };
    let paths = words.filter(is_script).filter_map(|word| {
        match word.strip_prefix(b"$HOME/").or(word.strip_prefix(b"${HOME}/")) {
            Some(inner) => Some(home?.join(from_bytes(inner))),
            None => expand(word, home),
        }
    });
    // `cd ~/project` does not run the project.
    paths.filter(|path| path.is_relative() || !path.join(".git").exists()).collect()
}

fn global_files(home: &Path, xdg_config_home: Option<&Path>) -> [PathBuf; 2] {
    let config_home = xdg_config_home.map_or_else(|| home.join(".config"), Path::to_owned);
    [config_home.join("git/config"), home.join(".gitconfig")]
}

/// The caller's global settings, with unconditional includes in their places.
fn global(home: &Path, xdg_config_home: Option<&Path>) -> Vec<Setting> {
    fn load(file: &Path, home: &Path, depth: usize, all: &mut Vec<Setting>) {
        let text = read_anywhere(file, MAX_CONFIG_BYTES).filter(|_| depth <= MAX_INCLUDE_DEPTH);
        for setting in text.and_then(|text| config::parse(&text)).unwrap_or_default() {
            match included(file, &setting, Some(home)) {
                Some(inner) if setting.key.section == "include" => {
                    load(&inner, home, depth + 1, all)
                }
                _ => all.push(setting),
            }
        }
    }
    let mut all = Vec::new();
    for file in global_files(home, xdg_config_home) {
        load(&file, home, 0, &mut all);
    }
    all
}

/// The guest's `~/.gitconfig`: the harmless part of the caller's global settings.
pub fn guest_git_config(home: &Path, xdg_config_home: Option<&Path>) -> Vec<u8> {
    let settings = global(home, xdg_config_home);
    let mut text = Vec::new();
    config::render(
        settings.iter().filter(|setting| is_listed(PREFERENCES, &setting.key)),
        &mut text,
    );
    // The directories above a mounted tree belong to the sandbox, not to the agent.
    text.extend(b"[safe]\n\tdirectory = *\n");
    text
}

#[test]
fn the_manual_lists_every_allowed_setting() {
    let manual = include_str!("../../../../docs/workspace.md");
    for (section, names) in [PREFERENCES, DESCRIPTIONS, ADDRESSES].concat() {
        let row = manual.lines().find(|line| line.starts_with(&format!("| `{section}` |")));
        for name in names.split(' ') {
            assert!(row.is_some_and(|row| row.contains(&format!("`{name}`"))), "{section}.{name}");
        }
    }
}
