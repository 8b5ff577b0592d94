//! Takes paths, the host's name and the user's out of text that is to be published.

use std::env;
use std::ffi::{CStr, OsString};

/// How the names of variables end whose values are paths, even if they hold no slash.
const PATH_VARIABLES: [&str; 6] = ["PATH", "HOME", "DIR", "PREFIX", "VIRTUAL_ENV", "LIBRARY"];

pub struct Private {
    /// Each with what stands for it, the longest first.
    names: Vec<(String, &'static str)>,
}

impl Private {
    pub fn of_this_machine() -> Self {
        let mut paths = Vec::from_iter(
            [env::current_exe(), env::current_dir()]
                .into_iter()
                .flatten(),
        );
        for (name, value) in env::vars_os() {
            if PATH_VARIABLES
                .iter()
                .any(|it| name.to_string_lossy().ends_with(it))
            {
                paths.extend(env::split_paths(&value));
            }
        }
        let users = [
            uzers::get_current_username(),
            env::var_os("USER"),
            env::var_os("LOGNAME"),
        ];
        let text = |it: OsString| it.to_string_lossy().into_owned();
        Self::new(
            paths.into_iter().map(|it| text(it.into())),
            users.into_iter().flatten().map(text),
            &host_name(),
        )
    }

    fn new(
        paths: impl Iterator<Item = String>,
        users: impl Iterator<Item = String>,
        host: &str,
    ) -> Self {
        // The other paths are known by their slashes.
        let paths = paths.filter(|it| !it.contains('/') || it.contains(ends_word));
        let hosts = [host, host.split('.').next().unwrap_or(host)];
        let mut names = Vec::from_iter(
            (paths.map(|it| (it, "<path>")))
                .chain(users.map(|it| (it, "<user>")))
                .chain(hosts.map(|it| (it.into(), "<host>"))),
        );
        names.retain(|it| it.0.contains(char::is_alphabetic));
        names.sort_by_key(|it| std::cmp::Reverse(it.0.len()));
        Self { names }
    }

    pub fn remove_from(&self, text: &str) -> String {
        let text = (self.names.iter()).fold(text.into(), |text: String, (name, mask)| {
            without_name(&text, name, mask)
        });
        text.split_inclusive(ends_word).map(without_path).collect()
    }
}

fn host_name() -> String {
    let mut name = [0u8; 256];
    // SAFETY: the buffer is longer than the length given.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len() - 1) };
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
    name.to_string_lossy().into_owned()
}

fn ends_word(letter: char) -> bool {
    letter.is_whitespace() || "\"'`()[],;:=".contains(letter)
}

/// Replaces `name`, in either case, wherever it is not part of a longer one.
fn without_name(text: &str, name: &str, mask: &str) -> String {
    let (mut rest, mut kept) = (0, String::new());
    for (at, _) in (text.to_ascii_lowercase()).match_indices(&name.to_ascii_lowercase()) {
        let (before, after) = (&text[..at], &text[at + name.len()..]);
        let is_mask = before.ends_with('<') && mask[1..].starts_with(&format!("{name}>"));
        if !(is_mask
            || before.ends_with(char::is_alphanumeric)
            || after.starts_with(char::is_alphanumeric))
        {
            kept.extend([&text[rest..at], mask]);
            rest = at + name.len();
        }
    }
    kept + &text[rest..]
}

/// Of a path, only the name of a library or of a kernel's source is kept.
fn without_path(piece: &str) -> String {
    let word = piece.trim_end_matches(ends_word);
    let Some((folder, file)) = word.rsplit_once('/') else {
        return piece.into();
    };
    let is_telling = (file.starts_with("lib") && file.contains(".so")) || file.ends_with(".hip");
    match folder {
        "GB" | "tok" if file == "s" => piece.into(),
        _ if is_telling => format!("<path>{}", &piece[folder.len()..]),
        _ => format!("<path>{}", &piece[word.len()..]),
    }
}

#[cfg(test)]
mod tests {
    use super::Private;

    #[test]
    fn paths_and_names_go_and_the_rest_stays() {
        let paths = ["/srv/Ada B Lovelace/rocm", "myenv", "."].map(String::from);
        let private = Private::new(
            paths.into_iter(),
            ["ada".into()].into_iter(),
            "Mill.example.org",
        );
        for (text, public) in [
            (
                "/opt/x/libhiprtc.so.7: loaded",
                "<path>/libhiprtc.so.7: loaded",
            ),
            (
                "/tmp/comgr-1/input/flash.hip:3:1: error",
                "<path>/flash.hip:3:1: error",
            ),
            ("in `/srv/Ada B Lovelace/rocm/lib`.", "in `<path>`."),
            (
                "CONDA_PREFIX=myenv -I../a/b (~/c)",
                "CONDA_PREFIX=<path> <path> (<path>)",
            ),
            (
                "ada@mill:7 on MILL.example.org",
                "<user>@<host>:7 on <host>",
            ),
            (
                "adapt a million. 9 GB/s, 8 tok/s",
                "adapt a million. 9 GB/s, 8 tok/s",
            ),
        ] {
            assert_eq!(private.remove_from(text), public);
        }
    }
}
