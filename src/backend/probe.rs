//! What a back end finds on this machine, for diagnostics.

use super::{Backend, DeviceInfo, Rtc, gpu};
use crate::Error;

/// The outcome of looking for one back end. Made by [`Backend::probe`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Probe {
    /// Each library that was tried, in order, with the reason if it was passed over.
    pub libraries: Vec<(String, Option<String>)>,
    /// The version of the HIP runtime or the CUDA driver, if it loaded.
    pub runtime_version: Option<String>,
    /// The name and version of the run-time compiler, if it loaded. Of several, it is the one that
    /// suits the first device.
    pub compiler_version: Option<String>,
    /// The devices that opened.
    pub devices: Vec<DeviceInfo>,
    /// Why the back end, or a part of it, is unusable. Empty if all is well.
    pub problems: Vec<Error>,
}

impl Backend {
    /// The version of the HIP runtime or the CUDA driver, if it loads.
    pub(crate) fn runtime_version(self) -> Option<String> {
        let runtime = (self != Self::Cpu).then(|| gpu::runtime(self))?;
        runtime.get().ok().map(|found| found.version_text())
    }

    /// Looks for this back end's libraries, compiler and devices, and says what it found.
    pub fn probe(self) -> Probe {
        let mut probe = Probe {
            libraries: Vec::new(),
            runtime_version: self.runtime_version(),
            compiler_version: None,
            devices: Vec::new(),
            problems: Vec::new(),
        };
        match self.device_count() {
            Ok(count) => (0..count).for_each(|ordinal| match self.open(ordinal) {
                Ok(driver) => probe.devices.push(driver.info().clone()),
                Err(error) => probe.problems.push(error),
            }),
            Err(error) => probe.problems.push(error),
        }
        if self != Self::Cpu {
            probe.libraries.clone_from(&gpu::runtime(self).tried);
            probe.libraries.extend_from_slice(Rtc::tried(self));
            let mut archs = Vec::from_iter(probe.devices.iter().map(|info| Some(&*info.arch)));
            if archs.is_empty() || Rtc::find(self, None).is_err() {
                archs = vec![None];
            }
            archs.dedup();
            for arch in archs {
                match Rtc::find(self, arch) {
                    Ok(rtc) => _ = probe.compiler_version.get_or_insert(rtc.version().into()),
                    Err(error) => probe.problems.push(error),
                }
            }
        }
        probe
    }
}
