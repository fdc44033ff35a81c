//! GPU models: Google's names for them, ours for Slurm, and which can be attached to a VM.

use std::fmt;

const MAX_NAME_BYTES: usize = 40;

/// The GPUs that an N1 VM can be given, and how many at once. Other series come with theirs.
const ATTACHABLE: [(&str, &[u32]); 7] = [
    ("nvidia-tesla-p100", &[1, 2, 4]),
    ("nvidia-tesla-p100-vws", &[1, 2, 4]),
    ("nvidia-tesla-p4", &[1, 2, 4]),
    ("nvidia-tesla-p4-vws", &[1, 2, 4]),
    ("nvidia-tesla-t4", &[1, 2, 4]),
    ("nvidia-tesla-t4-vws", &[1, 2, 4]),
    ("nvidia-tesla-v100", &[1, 2, 4, 8]),
];

/// Google's name for an accelerator type, such as `nvidia-h100-80gb`. It is inline, so that a machine is `Copy`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct GpuModel([u8; MAX_NAME_BYTES]);

impl GpuModel {
    pub const ATTACHABLE: [&'static str; ATTACHABLE.len()] = {
        let (mut names, mut at) = ([""; ATTACHABLE.len()], 0);
        while at < names.len() {
            names[at] = ATTACHABLE[at].0;
            at += 1;
        }
        names
    };

    pub fn new(name: &str) -> Option<GpuModel> {
        let is_word = |word: &str| {
            !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit())
        };
        let mut bytes = [0; MAX_NAME_BYTES];
        bytes.get_mut(..name.len())?.copy_from_slice(name.as_bytes());
        let model = name.split('-').all(is_word).then_some(GpuModel(bytes))?;
        // Slurm would take a leading digit for the count.
        model.gres_type().starts_with(|c: char| c.is_ascii_lowercase()).then_some(model)
    }

    pub fn name(&self) -> &str {
        str::from_utf8(&self.0).expect("it is ASCII").trim_end_matches('\0')
    }

    /// What a job asks for, such as `h100`: the name without the maker, the memory and the edition.
    pub fn gres_type(&self) -> String {
        let is_memory = |word: &str| word.strip_suffix("gb").is_some_and(|size| size.parse::<u32>().is_ok());
        let is_model = |word: &&str| !["nvidia", "tesla", "mega", "vws"].contains(word) && !is_memory(word);
        self.name().split('-').filter(is_model).collect::<Vec<_>>().join("_")
    }

    /// The numbers of this GPU that one N1 VM can have.
    pub fn attachable_counts(&self) -> &'static [u32] {
        ATTACHABLE.iter().find(|(name, _)| *name == self.name()).map_or(&[], |(_, counts)| counts)
    }
}

impl fmt::Debug for GpuModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
