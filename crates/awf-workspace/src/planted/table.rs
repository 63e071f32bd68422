//! The files that tools run of their own accord, and those that CI runs.
//!
//! A pattern is a run of path components that may stand at any depth, and covers all below it.
//! A component may hold one `*`. Case is ignored, as some filesystems do.

use std::path::Path;

use crate::path::bytes;

/// Why the files are withheld, and their patterns.
const AUTO_RUN: &[(&str, &[&str])] = &[
    (
        "a git hook manager runs this",
        &[
            ".githooks",
            ".husky",
            ".pre-commit-config.yaml",
            "lefthook*.yml",
            ".lefthook*",
            "lefthook*.yaml",
            "lefthook*.toml",
            "lefthook*.json",
            ".overcommit.yml",
        ],
    ),
    (
        "a version control tool takes commands from this",
        &[".gitconfig", ".hg/hgrc", ".sl/config", ".jj/repo/config.toml"],
    ),
    (
        "a shell runs this",
        &[
            ".envrc",
            ".envrc.*",
            ".autoenv*",
            ".bashrc",
            ".bash_profile",
            ".bash_login",
            ".bash_logout",
            ".profile",
            ".zshrc",
            ".zshenv",
            ".zprofile",
            ".zlogin",
            ".zlogout",
            ".rvmrc",
            "mise.toml",
            "mise.*.toml",
            ".mise.toml",
            ".mise.*.toml",
            ".mise",
            ".config/mise*",
            ".config/fish",
        ],
    ),
    (
        "an editor or debugger runs commands from this",
        &[
            ".vscode/tasks.json",
            ".vscode/settings.json",
            ".vscode/launch.json",
            ".vscode/mcp.json",
            "*.code-workspace",
            ".devcontainer",
            ".devcontainer.json",
            ".idea",
            ".run",
            ".zed",
            ".helix",
            ".exrc",
            ".vimrc",
            ".nvimrc",
            ".nvim.lua",
            ".lvimrc",
            ".lazy.lua",
            ".dir-locals*.el",
            "*.sublime-project",
            ".gdbinit",
            ".lldbinit",
            ".ripgreprc",
        ],
    ),
    (
        "a coding agent runs commands from this",
        &[
            ".mcp.json",
            ".claude/settings*.json",
            ".claude/hooks",
            ".claude/commands",
            ".claude/agents",
            ".claude/skills",
            ".codex/config.toml",
            ".codex/hooks*",
            ".codex/rules",
            ".gemini/settings.json",
            ".gemini/.env",
            ".gemini/commands",
            ".gemini/extensions",
            ".cursor/mcp.json",
            ".cursor/hooks*",
            ".cursor/cli.json",
            ".cursor/environment.json",
            ".github/hooks",
            ".github/mcp.json",
            ".copilot",
            ".windsurf/hooks.json",
            ".roo/mcp.json",
            ".kiro/hooks",
            ".kiro/settings",
            ".amazonq/mcp.json",
            ".continue",
            ".opencode",
            "opencode.json*",
            ".aider.conf.yml",
        ],
    ),
];

const CI: &[&str] = &[
    ".github/workflows",
    ".github/actions",
    "action.yml",
    "action.yaml",
    ".gitlab-ci.yml",
    ".gitlab/ci",
    ".circleci",
    ".buildkite",
    ".travis.yml",
    "jenkinsfile",
    "azure-pipelines.yml",
    "bitbucket-pipelines.yml",
    ".drone.yml",
    ".woodpecker*",
    ".forgejo/workflows",
    ".gitea/workflows",
    "cloudbuild.yaml",
    "appveyor.yml",
    ".cirrus.yml",
];

/// Why a file at this relative path would be run. A `link` counts if it could lead to such a file.
pub(crate) fn auto_run_reason(path: &Path, link: bool) -> Option<&'static str> {
    let lower = bytes(path).to_ascii_lowercase();
    let names = components(&lower);
    // Published packages are full of their authors' editor settings, which no tool reads there.
    let outer = names.split(|name| *name == b"node_modules").next().unwrap_or_default();
    let link = link && outer.len() == names.len();
    let mut rows = AUTO_RUN.iter();
    rows.find(|(_, patterns)| patterns.iter().any(|pattern| matches(pattern, outer, link)))
        .map(|(reason, _)| *reason)
}

pub(crate) fn is_ci_file(path: &Path) -> bool {
    let lower = bytes(path).to_ascii_lowercase();
    let names = components(&lower);
    CI.iter().any(|pattern| matches(pattern, &names, false))
}

fn components(path: &[u8]) -> Vec<&[u8]> {
    path.split(|&byte| byte == b'/').collect()
}

/// With `partly`, it is enough that the path ends in the pattern's first components.
fn matches(pattern: &str, names: &[&[u8]], partly: bool) -> bool {
    let first = pattern.as_bytes()[0];
    let mut starts =
        (0..names.len()).filter(|&start| first == b'*' || names[start].first() == Some(&first));
    starts.any(|start| {
        let mut names = names[start..].iter();
        pattern.split('/').all(|part| names.next().map_or(partly, |name| matches_name(part, name)))
    })
}

fn matches_name(pattern: &str, name: &[u8]) -> bool {
    match pattern.split_once('*') {
        Some((head, tail)) => {
            name.strip_prefix(head.as_bytes()).is_some_and(|rest| rest.ends_with(tail.as_bytes()))
        }
        None => name == pattern.as_bytes(),
    }
}

#[test]
fn the_manual_lists_every_pattern() {
    let manual = include_str!("../../../../docs/workspace.md");
    for pattern in AUTO_RUN.iter().flat_map(|(_, patterns)| *patterns).chain(CI) {
        assert!(manual.contains(&format!("`{pattern}`")), "{pattern}");
    }
}
