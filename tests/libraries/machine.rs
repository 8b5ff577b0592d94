//! A folder of stand-in libraries, and commands that run as if those were what is installed.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

/// The sources that name the vendors' functions.
const BINDINGS: [&str; 6] = [
    include_str!("../../src/backend/gpu/api.rs"),
    include_str!("../../src/backend/gpu/cuda.rs"),
    include_str!("../../src/backend/gpu/hip.rs"),
    include_str!("../../src/backend/gpu/graph_reader/cuda.rs"),
    include_str!("../../src/backend/gpu/graph_reader/hip.rs"),
    include_str!("../../src/backend/gpu/rtc.rs"),
];
const SEARCH_VARIABLES: [&str; 6] = [
    "ROCM_PATH",
    "HIP_PATH",
    "CUDA_HOME",
    "CUDA_PATH",
    "VIRTUAL_ENV",
    "CONDA_PREFIX",
];

/// A card's name, architecture and multiprocessors, and 1 if it is integrated.
pub type Card = (&'static str, &'static str, u32, u8);

/// Its folder `system` is on the loader's path.
pub struct Machine(TempDir);

impl Machine {
    /// With an NVIDIA driver that sees no card, which hides any real one.
    pub fn new() -> Self {
        let machine = Self(tempfile::tempdir().unwrap());
        machine.cuda_driver(13_000, &[]);
        machine
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(relative)
    }

    /// Builds `stand_in.c` as `file`. Each function that the back ends bind and whose name starts
    /// with `prefix` is there, if only to fail.
    pub fn library(&self, file: &str, prefix: Option<&str>, options: &[&str]) {
        let is_wanted = |word: &&str| {
            let rest = prefix.and_then(|prefix| word.strip_prefix(prefix));
            rest.is_some_and(|rest| rest.starts_with(char::is_uppercase))
        };
        let words = BINDINGS
            .iter()
            .flat_map(|text| text.split(|c: char| !c.is_alphanumeric() && c != '_'));
        let failing: String = BTreeSet::from_iter(words.filter(is_wanted))
            .iter()
            .map(|name| format!("__attribute__((weak)) int {name}() {{ return 1; }}\n"))
            .collect();
        let (path, rest) = (self.path(file), self.path("failing.c"));
        fs::write(&rest, failing).unwrap();
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let status = Command::new("cc")
            .args(["-shared", "-fPIC", "tests/libraries/stand_in.c"])
            .args([&rest, Path::new("-o"), &path])
            .arg(format!("-Wl,-soname,{}", soname(&path)))
            .args(options)
            .arg("-ldl")
            .status();
        assert!(status.unwrap().success());
    }

    pub fn link(&self, link: &str, target: &str) {
        std::os::unix::fs::symlink(self.path(target), self.path(link)).unwrap();
    }

    pub fn hip_runtime(&self, file: &str, [major, minor]: [u32; 2], cards: &[Card]) {
        let version = format!("-DVERSION={}", major * 10_000_000 + minor * 100_000);
        self.library(file, Some("hip"), &["-DHIP", &version, &devices(cards)]);
    }

    pub fn hiprtc(&self, file: &str) {
        self.library(file, Some("hiprtc"), &["-DHIPRTC"]);
    }

    /// The runtime, hiprtc and the code object manager, with no links, as pip lays them out.
    pub fn rocm(&self, folder: &str, version: [u32; 2], cards: &[Card]) {
        let major = version[0];
        self.hip_runtime(&format!("{folder}/libamdhip64.so.{major}"), version, cards);
        self.hiprtc(&format!("{folder}/libhiprtc.so.{major}"));
        self.library(&format!("{folder}/libamd_comgr.so.3"), None, &["-DCOMGR"]);
    }

    pub fn cuda_driver(&self, version: u32, cards: &[Card]) {
        let options = ["-DCUDA", &format!("-DVERSION={version}"), &devices(cards)];
        self.library("system/libcuda.so.1", Some("cu"), &options);
    }

    /// NVRTC 13 compiles for `sm_90`, and NVRTC 12 for `sm_70` too.
    pub fn nvrtc(&self, folder: &str, major: u32) {
        let archs = format!("-DARCHS={}", if major < 13 { "70,90" } else { "90" });
        let options = ["-DNVRTC", &format!("-DVERSION={major}"), &archs];
        let file = format!("{folder}/libnvrtc.so.{major}");
        self.library(&file, Some("nvrtc"), &options);
        let builtins = format!("{folder}/libnvrtc-builtins.so.{major}.0");
        self.library(&builtins, None, &[]);
    }

    /// Each of `variables` is set to a path on this machine.
    pub fn command(&self, program: impl AsRef<OsStr>, variables: &[(&str, &str)]) -> Command {
        let mut command = Command::new(program);
        for name in SEARCH_VARIABLES {
            command.env_remove(name);
        }
        let always = [
            ("LD_LIBRARY_PATH", "system"),
            ("HIPGRAPH_CACHE_DIR", "cache"),
        ];
        for (name, path) in always.iter().chain(variables) {
            command.env(name, self.path(path));
        }
        command
    }

    /// The report of `hipgraph doctor`.
    pub fn doctor(&self, variables: &[(&str, &str)]) -> Value {
        let mut command = self.command(env!("CARGO_BIN_EXE_hipgraph"), variables);
        let output = command.args(["doctor", "--json"]).output().unwrap();
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
    }

    /// The code that `hipgraph compile` caches for `arch`, or its complaint.
    pub fn compile(&self, arch: &str, variables: &[(&str, &str)]) -> Result<String, String> {
        let mut command = self.command(env!("CARGO_BIN_EXE_hipgraph"), variables);
        command.args(["compile", "--model", "tests/fixtures/llama", "--arch", arch]);
        let output = command.output().unwrap();
        if !output.status.success() {
            return Err(String::from_utf8(output.stderr).unwrap());
        }
        let entry = fs::read_dir(self.path("cache")).unwrap().next().unwrap();
        let entry = fs::read(entry.unwrap().path()).unwrap();
        fs::remove_dir_all(self.path("cache")).unwrap();
        let checksum_bytes = 32;
        Ok(String::from_utf8_lossy(&entry[checksum_bytes..]).into_owned())
    }
}

/// The file's name up to its major version. NVRTC's built-ins keep their minor version too.
fn soname(path: &Path) -> String {
    let name = path.file_name().unwrap().to_str().unwrap();
    let parts = if name.contains("builtins") { 4 } else { 3 };
    Vec::from_iter(name.split('.').take(parts)).join(".")
}

fn devices(cards: &[Card]) -> String {
    let entry = |(name, arch, multiprocessors, integrated): &Card| {
        format!("{{{name:?}, {arch:?}, {multiprocessors}, {integrated}}},")
    };
    format!("-DDEVICES={}", String::from_iter(cards.iter().map(entry)))
}
