//! What can go wrong with a model. Each message names the culprit, the cause and the cure.

use std::io;
use std::path::PathBuf;

/// The result of an operation on a model.
pub type Result<T, E = Error> = std::result::Result<T, E>;

fn mebibytes(bytes: usize) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}

/// Why a model could not be found, read or used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The engine or the device failed.
    #[error(transparent)]
    Engine(#[from] crate::Error),

    /// The model, or a rank's share of it, does not fit on the device.
    #[error(
        "the model needs {:.1} MiB ({:.1} for weights, {:.1} for the KV cache{}), but {device} has \
         {:.1} MiB free; use a smaller model, batch or context, or larger or more devices",
        mebibytes(.weight_bytes.saturating_add(*.cache_bytes).saturating_add(*.scratch_bytes)),
        mebibytes(*.weight_bytes),
        mebibytes(*.cache_bytes),
        match *.scratch_bytes {
            0 => String::new(),
            bytes => format!(", {:.1} for scratch", mebibytes(bytes)),
        },
        mebibytes(*.free_bytes)
    )]
    #[non_exhaustive]
    TooLarge {
        /// The size of the weights.
        weight_bytes: usize,
        /// The size of the KV cache for the batch and context asked for, with any recurrent state.
        cache_bytes: usize,
        /// What the steps need besides, or 0 if the other two are too much already.
        scratch_bytes: usize,
        /// What the device has left.
        free_bytes: usize,
        /// Its name.
        device: String,
    },

    /// A request has no tokens.
    #[error("the prompt is empty; give at least one token")]
    EmptyPrompt,

    /// A model that is quantised was to be quantised again.
    #[error(
        "the model is already quantised; load it as it is, or quantise its unquantised weights"
    )]
    AlreadyQuantized,

    /// A model cannot draft for another.
    #[error(
        "the draft model does not fit: {cause}; use a smaller model of the same vocabulary, or none"
    )]
    #[non_exhaustive]
    UnfitDraft {
        /// Why not.
        cause: String,
    },

    /// The logits hold a NaN or an infinity.
    #[error(
        "the model's output is not a number: its weights are damaged, or a query, key or value, or \
         an f16 or quantised model's activation, is past f16's 65,504; check the files, or use \
         another model"
    )]
    NotFinite,

    /// The path given for a checkpoint is neither a folder nor a GGUF file.
    #[error(
        "{path} {problem}; pass the folder that holds config.json, a GGUF file, or a hub id such \
         as owner/name"
    )]
    #[non_exhaustive]
    NotAFolder {
        /// The path given.
        path: PathBuf,
        /// What is there instead.
        problem: &'static str,
    },

    /// A file that the checkpoint needs is absent.
    #[error("{path} is missing; {cure}")]
    #[non_exhaustive]
    MissingFile {
        /// Where the file should be.
        path: PathBuf,
        /// How to get it.
        cure: &'static str,
    },

    /// The system refused to read a file.
    #[error("cannot read {path}: {cause}; check the file and its permissions")]
    #[non_exhaustive]
    Read {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },

    /// A file is cut off, malformed or not what its name says.
    #[error("{path} {problem}; repair the file or download it again")]
    #[non_exhaustive]
    DamagedFile {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },

    /// A file holds Git LFS's placeholder and not its contents.
    #[error(
        "{path} is a Git LFS pointer and not the file itself; run `git lfs pull` in its folder"
    )]
    #[non_exhaustive]
    LfsPointer {
        /// The file.
        path: PathBuf,
    },

    /// A setting has the wrong type or an impossible value.
    #[error("`{key}` in {origin} is {value}; set it to {expected}")]
    #[non_exhaustive]
    InvalidSetting {
        /// Where the setting is: a file, the [`Config`](super::Config), the options or a request.
        origin: String,
        /// The setting's name there.
        key: String,
        /// What it is.
        value: String,
        /// What it may be.
        expected: String,
    },

    /// The checkpoint needs something that is not implemented, and would be wrong without it.
    #[error("{path} has {feature}, which hipgraph does not implement; {cure}")]
    #[non_exhaustive]
    Unsupported {
        /// The file or folder that asks for it.
        path: PathBuf,
        /// The setting, tensor or format.
        feature: String,
        /// What works instead.
        cure: &'static str,
    },

    /// The weights lack a tensor that the configuration calls for.
    #[error(
        "the weights in {dir} have no tensor `{name}`, which config.json calls for; \
         take both from the same model"
    )]
    #[non_exhaustive]
    MissingTensor {
        /// The checkpoint's folder.
        dir: PathBuf,
        /// The tensor.
        name: String,
    },

    /// A tensor's shape disagrees with the configuration.
    #[error(
        "`{name}` in {path} has shape {found:?}, but config.json calls for {expected:?}; \
         take both from the same model"
    )]
    #[non_exhaustive]
    TensorShape {
        /// The weights file.
        path: PathBuf,
        /// The tensor.
        name: String,
        /// Its shape in the file.
        found: Vec<usize>,
        /// The shape that the configuration implies.
        expected: Vec<usize>,
    },

    /// The weights hold a tensor that the decoder would not apply.
    #[error(
        "{path} has a tensor `{name}` that config.json does not call for, and leaving it out \
         would change the result; use unquantised weights with their own config.json"
    )]
    #[non_exhaustive]
    UnexpectedTensor {
        /// The weights file.
        path: PathBuf,
        /// The tensor.
        name: String,
    },

    /// [`Config::shape`](super::Config::shape) does not know the name.
    #[error("there is no model shape `{name}`; choose one of {}", .known.join(", "))]
    #[non_exhaustive]
    UnknownShape {
        /// The name given.
        name: String,
        /// The names that exist.
        known: &'static [&'static str],
    },

    /// The prompt and one more token are longer than the model's context.
    #[error(
        "a prompt of {tokens} tokens leaves no room for a reply within the model's `{key}` of \
         {limit_tokens}; shorten the prompt"
    )]
    #[non_exhaustive]
    ContextTooLong {
        /// The prompt's length.
        tokens: usize,
        /// The setting that limits it: `max_position_embeddings` or `sliding_window`.
        key: &'static str,
        /// The longest context allowed.
        limit_tokens: usize,
    },

    /// A token has no row in the model's embedding table.
    #[error(
        "token id {token} is past the model's vocabulary of {vocab_size}; \
         use the tokenizer that belongs to this model"
    )]
    #[non_exhaustive]
    TokenPastVocabulary {
        /// The token.
        token: u32,
        /// The number of tokens that the model knows.
        vocab_size: usize,
    },

    /// The tokenizer failed on a text or on tokens.
    #[error("the tokenizer in {path} failed: {cause}; check that the file belongs to this model")]
    #[non_exhaustive]
    Tokenize {
        /// The tokenizer's file.
        path: PathBuf,
        /// What the tokenizer said.
        cause: String,
    },

    /// A chat was given to a checkpoint with no chat template.
    #[error(
        "{dir} has no default chat template in chat_template.jinja, tokenizer_config.json or GGUF \
         metadata, as is usual for a base model; give it a raw prompt, or use an \
         instruction-tuned model"
    )]
    #[non_exhaustive]
    NoChatTemplate {
        /// The checkpoint's folder or GGUF file.
        dir: PathBuf,
    },

    /// The chat template is malformed, or refused the messages.
    #[error(
        "the chat template in {path} failed: {cause}; change the messages or the template, or \
         give a raw prompt"
    )]
    #[non_exhaustive]
    ChatTemplate {
        /// The file that holds the template.
        path: PathBuf,
        /// What the template said.
        cause: String,
    },

    /// A JSON schema, regex or grammar is malformed, is past a limit, or cannot be enforced.
    #[error("cannot constrain the reply: {cause}")]
    #[non_exhaustive]
    InvalidConstraint {
        /// What is wrong with it. An unsupported keyword is named.
        cause: String,
    },

    /// The hub shows no model of this id.
    #[error(
        "`{id}` is not a folder, a file, or a hub model with a config.json or GGUF files; check \
         the spelling, and set HF_TOKEN if the model is private"
    )]
    #[non_exhaustive]
    UnknownModel {
        /// The hub id.
        id: String,
    },

    /// The hub has the model but denies access to it.
    #[error(
        "`{id}` is gated or closed to this account; accept its terms on its hub page, and set \
         HF_TOKEN to a token of the account that did"
    )]
    #[non_exhaustive]
    GatedModel {
        /// The hub id.
        id: String,
    },

    /// The model is not wholly cached, and downloads are turned off.
    #[error(
        "`{id}` is not wholly in the cache at {cache}, and HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE \
         forbids a download; unset it, or pass a folder"
    )]
    #[non_exhaustive]
    Offline {
        /// The hub id.
        id: String,
        /// The cache that was searched.
        cache: PathBuf,
    },

    /// A file could not be fetched from the hub.
    #[error("cannot download {file} of `{id}`: {cause}; {cure}")]
    #[non_exhaustive]
    Download {
        /// The hub id.
        id: String,
        /// The file's name in the model.
        file: String,
        /// What went wrong.
        cause: String,
        /// What to check.
        cure: &'static str,
    },

    /// A prompt has more text than the tokenizer takes at once.
    #[error(
        "the prompt has {bytes} bytes of text, past the limit of {} MiB; shorten it",
        mebibytes(*.limit_bytes)
    )]
    #[non_exhaustive]
    PromptTooLong {
        /// The length of the text in UTF-8.
        bytes: usize,
        /// The most that is allowed.
        limit_bytes: usize,
    },

    /// A prompt has so many more tokens than the context holds that they were not all counted.
    #[error(
        "the prompt has far more tokens than fit: the context holds {context_tokens}; shorten it"
    )]
    #[non_exhaustive]
    PromptPastContext {
        /// What [`Tokenizer::limit_to_context`](super::Tokenizer::limit_to_context) was given.
        context_tokens: usize,
    },

    /// A message has a name, and the chat template would leave it out.
    #[error("the chat template has no place for the name of message {index}; put it in the text")]
    #[non_exhaustive]
    UnusedName {
        /// The message's place in the conversation, from 0.
        index: usize,
    },

    /// A chat has tools, calls or results, and the chat template cannot carry them.
    #[error(
        "the model's chat template {lack}; leave out the tools, or use a model or a template \
         that supports them"
    )]
    #[non_exhaustive]
    NoTools {
        /// What the template lacks.
        lack: &'static str,
    },

    /// A tool is malformed or past a limit, or its schema cannot be enforced.
    #[error("tool {index} cannot be used: {cause}")]
    #[non_exhaustive]
    InvalidTool {
        /// The tool's place in the list, from 0.
        index: usize,
        /// What is wrong with it.
        cause: String,
    },

    /// The tool choice asks for a call that no tool allows.
    #[error("the tool choice {cause}; change it, or add the tool")]
    #[non_exhaustive]
    InvalidToolChoice {
        /// What it asks for.
        cause: String,
    },

    /// A message of a chat is malformed.
    #[error("message {index} cannot be used: {cause}")]
    #[non_exhaustive]
    InvalidMessage {
        /// The message's place in the conversation, from 0.
        index: usize,
        /// What is wrong with it.
        cause: String,
    },

    /// A folder or a hub model has GGUF files, and what was given does not single one out.
    #[error("{model} {problem}:\n  {}", .choices.join("\n  "))]
    #[non_exhaustive]
    ChooseFile {
        /// The folder or the hub id.
        model: String,
        /// Why none was chosen, and how to choose.
        problem: String,
        /// The models, each by the name of its first file.
        choices: Vec<String>,
    },

    /// A tokenizer was asked of a GGUF file that holds none.
    #[error("{path} has no vocabulary; give token ids in place of text, or use another file")]
    #[non_exhaustive]
    NoVocabulary {
        /// The file.
        path: PathBuf,
    },

    /// A size of the model does not divide by the number of ranks.
    #[error(
        "the model cannot be split over {ranks} ranks: {cause}; the counts that fit are {choices:?}"
    )]
    #[non_exhaustive]
    CannotSplit {
        /// The count that was asked for.
        ranks: usize,
        /// Which size it is.
        cause: String,
        /// The counts that divide every size.
        choices: Vec<usize>,
    },
}
