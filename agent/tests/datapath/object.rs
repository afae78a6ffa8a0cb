//! The committed object has to be the one that its sources give.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use sha2::{Digest, Sha256};

fn add_sums(root: &Path, path: &Path, sums: &mut BTreeMap<String, String>) {
    if let Ok(entries) = fs::read_dir(root.join(path)) {
        return entries
            .for_each(|entry| add_sums(root, &path.join(entry.unwrap().file_name()), sums));
    }
    let sum = Sha256::digest(fs::read(root.join(path)).unwrap());
    sums.insert(path.display().to_string(), sum.iter().map(|byte| format!("{byte:02x}")).collect());
}

#[test]
fn the_object_is_not_stale() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let mut present = BTreeMap::new();
    for path in
        ["agent-common/src", "agent-ebpf/src", "agent/ebpf/egresswall.o", "xtask/src/ebpf.rs"]
    {
        add_sums(root, path.as_ref(), &mut present);
    }
    let recorded = fs::read_to_string(root.join("agent/ebpf/sources.sha256")).unwrap();
    let recorded = recorded.lines().filter_map(|line| line.split_once("  "));
    let recorded: BTreeMap<_, _> =
        recorded.map(|(sum, path)| (path.to_owned(), sum.to_owned())).collect();

    assert_eq!(recorded, present, "run `cargo xtask build-ebpf`");
}
