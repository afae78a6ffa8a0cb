//! `npm install` with an empty cache and no lock file.

use lab::{CA, WWW};
use serde_json::{Map, json};

use super::ways;
use crate::rig::{self, numbers};

const REGISTRY: &str = "https://ok.example.com/org";
const CASES: [(&str, usize); 2] =
    [("`npm install` of 5 packages", 5), ("`npm install` of 50 packages", 50)];

pub fn row() {
    let lab = rig::lab();
    let _web = lab.web();
    let mut random = fastrand::Rng::with_seed(0);
    for name in (0..CASES[1].1).map(|number| format!("p{number}")) {
        let mut manifest = json!({ "name": name, "version": "1.0.0" });
        lab.write(format!("/srv/npm/{name}/package/package.json"), manifest.to_string());
        for file in 0..4 {
            let source: String = (0..8000).map(|_| random.alphanumeric()).collect();
            lab.write(format!("/srv/npm/{name}/package/{file}.js"), source);
        }
        manifest["dist"] = json!({ "tarball": format!("{REGISTRY}/{name}.tgz") });
        let listing = json!({"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": manifest}});
        lab.write(format!("{WWW}/org/{name}"), listing.to_string());
    }
    let pack = format!("for p in *; do tar -C $p -czf {WWW}/org/$p.tgz package || exit; done");
    lab.sh(pack).dir("/srv/npm").succeeds();

    ways::compare(&lab, &CASES, 3, |probe, variables, &count| {
        let wanted: Map<_, _> = (0..count).map(|n| (format!("p{n}"), "1".into())).collect();
        let script = format!(
            "set -e; rm -rf app; mkdir app; cd app; echo '{}' > package.json
             export NODE_EXTRA_CA_CERTS=${{NODE_EXTRA_CA_CERTS:-{CA}}}
             {variables} bench client time 1 npm install --registry {REGISTRY}/ --cache cache \
                 --no-audit --no-fund --no-update-notifier --loglevel error
             ls node_modules | wc -l",
            json!({ "dependencies": wanted })
        );
        let numbers = numbers(probe, script);
        assert_eq!(numbers[1], count as f64);
        numbers[0]
    });
}
