//! `git clone` over HTTPS, from `git http-backend`.

use lab::Site;

use super::ways;
use crate::rig::{self, numbers};

const CASES: [(&str, usize); 2] =
    [("`git clone` of 200 files, 2 MB", 200), ("`git clone` of 2,000 files, 20 MB", 2000)];
const SERVER: &str = "location /org/ {
    include /etc/nginx/fastcgi_params; fastcgi_pass unix:/srv/cgi.sock; fastcgi_buffering off;
    fastcgi_param SCRIPT_FILENAME /usr/lib/git-core/git-http-backend; fastcgi_param PATH_INFO $uri;
    fastcgi_param GIT_PROJECT_ROOT /srv/git; fastcgi_param GIT_HTTP_EXPORT_ALL 1;
}";

pub fn row() {
    let lab = rig::lab();
    let _web = lab.web_with(Site { server: SERVER, ..Site::default() });
    let cgi = lab.internet.command("fcgiwrap").words("-s unix:/srv/cgi.sock").spawn();
    let _cgi = cgi.until(|| lab.exists("/srv/cgi.sock"));
    for (_, files) in CASES {
        // Packed as on a forge, so that the server only has to send it.
        lab.sh(format!(
            "set -e; git init -q /srv/git/org/{files}; cd /srv/git/org/{files}
             head -c {files}0000 /dev/urandom | split -a 3 -b 10000
             git config core.compression 0; git add .
             git -c user.name=a -c user.email=a@example.com commit -qm files
             git repack -qadb --window 0"
        ))
        .succeeds();
    }

    ways::compare(&lab, &CASES, 5, |probe, variables, &files| {
        let script = format!(
            "set -e; rm -rf clone
             {variables} bench client time 1 git clone -q https://ok.example.com/org/{files} clone
             ls clone | wc -l"
        );
        let numbers = numbers(probe, script);
        assert_eq!(numbers[1], files as f64);
        numbers[0]
    });
}
