//! `SHA256SUMS`, `manifest.json` and the SPDX bill of materials, and the check of all three.

use crate::{Error, KERNEL, ROOTFS, Result, SUPERVISOR, digest, place};
use awf_runtime::Problems;
use awf_sys::{Context, chain};
use serde::Serialize;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

const SUMS: &str = "SHA256SUMS";
const MANIFEST: &str = "manifest.json";
const SBOM: &str = "sbom.spdx.json";
const FORMAT: u32 = 1;

/// The SHA-256 of each file of a bundle, by name.
pub type Digests = BTreeMap<String, String>;

/// Something that went into the bundle.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Component {
    pub name: String,
    pub version: String,
    pub licence: String,
    pub sha256: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub built_with: Option<String>,
}

impl Component {
    pub fn of_file(name: &str, version: &str, licence: &str, path: &Path) -> Result<Self> {
        Ok(Self {
            name: name.into(),
            version: version.into(),
            licence: licence.into(),
            sha256: digest(path)?,
            built_with: None,
        })
    }
}

pub(crate) fn write(dir: &Path, files: &[&str], components: &[Component]) -> Result<Digests> {
    let digests = files.iter().map(|name| Ok(((*name).to_owned(), digest(&dir.join(name))?)));
    let digests: Digests = digests.collect::<Result<_>>()?;
    let sums: String = digests.iter().map(|(name, sha256)| format!("{sha256}  {name}\n")).collect();
    let manifest = json!({
        "format": FORMAT,
        "awfVersion": env!("CARGO_PKG_VERSION"),
        "architecture": std::env::consts::ARCH,
        "files": digests,
        "inputs": components,
    });
    let identity =
        awf_runtime::artifact::sha256(sums.as_bytes()).to("name the bill of materials")?;
    let sbom = bill_of_materials(&identity, &digests, components);
    for (name, text) in
        [(MANIFEST, format!("{manifest:#}\n")), (SBOM, format!("{sbom:#}\n")), (SUMS, sums)]
    {
        place(
            dir,
            name,
            0o644,
            |path| Ok(fs::write(path, text).to(format_args!("write {name}"))?),
        )?;
    }
    Ok(digests)
}

fn bill_of_materials(identity: &str, digests: &Digests, components: &[Component]) -> Value {
    let files = digests
        .iter()
        .map(|(name, sha256)| (name, env!("CARGO_PKG_VERSION"), "NOASSERTION", sha256));
    let inputs =
        components.iter().map(|c| (&c.name, c.version.as_str(), c.licence.as_str(), &c.sha256));
    let (mut packages, mut relationships) = (Vec::new(), Vec::new());
    for (index, (name, version, licence, sha256)) in files.chain(inputs).enumerate() {
        let id = format!("SPDXRef-Package-{index}");
        relationships.push(json!({
            "spdxElementId": "SPDXRef-DOCUMENT",
            "relationshipType": "DESCRIBES",
            "relatedSpdxElement": id,
        }));
        packages.push(json!({
            "SPDXID": id,
            "name": name,
            "versionInfo": version,
            "downloadLocation": "NOASSERTION",
            "filesAnalyzed": false,
            "licenseDeclared": licence,
            "checksums": [{ "algorithm": "SHA256", "checksumValue": sha256 }],
        }));
    }
    json!({
        "spdxVersion": "SPDX-2.3",
        "dataLicense": "CC0-1.0",
        "SPDXID": "SPDXRef-DOCUMENT",
        "name": "awf-guest-bundle",
        "documentNamespace": format!("https://spdx.org/spdxdocs/awf-guest-bundle-{identity}"),
        "creationInfo": {
            "created": "1970-01-01T00:00:00Z",
            "creators": [concat!("Tool: awf-", env!("CARGO_PKG_VERSION"))],
        },
        "packages": packages,
        "relationships": relationships,
    })
}

/// Checks every file against `SHA256SUMS`, and that against the manifest and the bill of materials.
pub fn verify(dir: &Path) -> Result<Digests> {
    let read = |name: &str| {
        let text = fs::read_to_string(dir.join(name))
            .to(format_args!("read {}", dir.join(name).display()))?;
        Ok::<_, Error>(text.trim_start_matches('\u{feff}').to_owned())
    };
    let parse = |name: &str| {
        serde_json::from_str::<Value>(&read(name)?)
            .map_err(|error| Error::Unusable(format!("{name}: {error}")))
    };
    let (manifest, sbom) = (parse(MANIFEST)?, parse(SBOM)?);
    if manifest["format"] != FORMAT {
        return Err(Error::Unusable(format!(
            "{MANIFEST} is of format {}; this AWF reads {FORMAT}",
            manifest["format"]
        )));
    }
    let mut problems = Problems::default();
    let mut digests = Digests::new();
    for line in read(SUMS)?.lines().filter(|line| !line.trim().is_empty()) {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [sha256, name] if !name.contains('/') => {
                digests
                    .insert(name.trim_start_matches('*').to_owned(), sha256.to_ascii_lowercase());
            }
            _ => problems
                .add(format!("{SUMS} has a line that is not a digest and a file name: {line}")),
        }
    }
    for name in [KERNEL, ROOTFS, SUPERVISOR].into_iter().filter(|name| !digests.contains_key(*name))
    {
        problems.add(format!("{SUMS} does not list {name}"));
    }
    if manifest["files"] != json!(digests) {
        problems.add(format!("{MANIFEST} and {SUMS} disagree"));
    }
    let packages = sbom["packages"].as_array().filter(|_| sbom["spdxVersion"] == "SPDX-2.3");
    for (name, expected) in &digests {
        match problems.check(digest(&dir.join(name)).map_err(|error| chain(&error))) {
            Some(actual) if actual != *expected => {
                problems.add(
                    Error::Mismatch { name: name.clone(), expected: expected.clone(), actual }
                        .to_string(),
                );
            }
            _ => {}
        }
        let describes = |package: &Value| {
            package["name"] == **name && package["checksums"][0]["checksumValue"] == **expected
        };
        if !packages.is_some_and(|packages| packages.iter().any(describes)) {
            problems.add(format!("{SBOM} does not describe {name}"));
        }
    }
    Ok(problems.or_value(Some(digests))?)
}
