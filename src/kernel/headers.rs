//! The headers that a program is compiled with: its own, and the stand-ins in `kernels/include`.
//!
//! Neither compiler can use the host's C library, and either may be installed without its SDK. The
//! stand-ins supply what kernels usually include, and defer to the SDK for 16-bit floats.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use super::Program;

/// Header texts by the name that they are included under.
pub(super) type Headers<'a> = BTreeMap<&'a str, &'a str>;

macro_rules! stand_ins {
    ($($file:literal: $($name:literal)+;)*) => {
        &[$($(($name, include_str!(concat!("../../kernels/include/", $file))),)+)*]
    };
}

const HIP: &[(&str, &str)] = stand_ins! {
    "hip_runtime.h": "hip/hip_runtime.h";
    "hip_fp16.h": "hip/hip_fp16.h";
    "hip_bf16.h": "hip/hip_bf16.h";
    "hip_bfloat16.h": "hip/hip_bfloat16.h";
    "float16.h": "hipgraph/float16.h";
};

const LIBC: &[(&str, &str)] = stand_ins! {
    "libc.h": "hipgraph/libc.h";
    "float.h": "float.h" "cfloat";
    "limits.h": "limits.h" "climits";
    "math.h": "math.h" "cmath";
    "numeric_limits.h": "limits";
    "stddef.h": "stddef.h" "cstddef";
    "stdint.h": "stdint.h" "cstdint";
    "stdlib.h": "stdlib.h" "cstdlib" "stdio.h" "cstdio" "string.h" "cstring" "assert.h" "cassert";
};

/// Whose C and C++ library a program gets.
#[derive(Clone, Copy)]
pub(super) enum Libc {
    StandIns,
    /// Whatever the compiler finds by itself, and nothing that the program does not ask for.
    Host,
}

/// The program's own headers, and each stand-in that neither they nor its `-I` folders replace.
pub(super) fn with_stand_ins(program: &Program, libc: Libc) -> Headers<'_> {
    let libc = match libc {
        Libc::StandIns => LIBC,
        Libc::Host => &[("hipgraph/libc.h", "")],
    };
    let folders = Vec::from_iter(program.options.iter().filter_map(|it| include_folder(it)));
    let is_replaced = |name: &str| folders.iter().any(|folder| folder.join(name).is_file());
    let stand_ins = HIP.iter().chain(libc).copied();
    let own = (program.headers.iter()).map(|(name, text)| (&**name, &**text));
    (stand_ins.filter(|(name, _)| !is_replaced(name)))
        .chain(own)
        .collect()
}

/// The folder in an option such as `-Idir`, or in the `dir` that follows a lone `-I`.
fn include_folder(option: &str) -> Option<&Path> {
    let prefixes = ["-I", "-isystem", "--include-path=", ""];
    let folder = prefixes.iter().find_map(|it| option.strip_prefix(it))?;
    (!folder.is_empty()).then(|| Path::new(folder))
}

/// hiprtc writes each header to a file of its name, which must stay inside its temporary folder.
pub(super) fn is_valid_name(name: &str) -> bool {
    let mut parts = Path::new(name).components();
    !name.is_empty() && parts.all(|part| matches!(part, Component::Normal(_)))
}
