//! Many clients that connect at once, and make ten HTTPS requests each.

use super::{requests, ways};
use crate::rig::{self, numbers};

pub fn row() {
    let lab = rig::lab();
    let _web = requests::web(&lab);
    let cases = [("50 clients at once", 50), ("500 clients at once", 500)];
    ways::compare(&lab, &cases, 5, |probe, variables, clients| {
        numbers(probe, format!("{variables} bench client burst {clients}"))[0]
    });
}
