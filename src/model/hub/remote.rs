//! One model on the hub: the list of its files, the description of each, and its bytes.
//!
//! A mirror may say anything. Whatever will become part of a path is checked here.

use std::collections::HashMap;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::http::Method;

use super::cache::is_commit;
use super::environment;
use super::failure::{Failure, retrying};
use super::http::{Answer, Client};
use crate::model::error::{Error, Result};
use crate::model::formats::shards::stays_inside;

pub(super) const MAIN: &str = "main";

const MAX_LISTING_BYTES: usize = 16 << 20;
const NO_SUCH_FILE: &str = "the model has no such file";

// The hub says these of a file, often in a redirect to it.
const COMMIT: &str = "X-Repo-Commit";
const LINKED_ETAG: &str = "X-Linked-ETag";
const LINKED_SIZE: &str = "X-Linked-Size";

pub(super) struct Remote {
    pub(super) id: String,
    client: Client,
}

/// What the hub says of a file before it is fetched.
pub(super) struct Description {
    pub(super) name: String,
    pub(super) commit: String,
    pub(super) size: Option<u64>,
    /// With no quotes. It may be a checksum, or opaque, or empty.
    pub(super) etag: String,
    /// The ETag in lower case, if it has the form of a SHA-1 or a SHA-256.
    pub(super) checksum: Option<String>,
}

impl Remote {
    pub(super) fn new(id: &str) -> Result<Self> {
        let client = Client::new().map_err(|cause| Error::Download {
            id: id.into(),
            file: "the files".into(),
            cause: cause.into(),
            cure: "correct it, or pass a folder",
        })?;
        let id = id.into();
        Ok(Self { id, client })
    }

    /// The names of the files on the main branch, but for any that could not lie in the cache.
    pub(super) fn list(&self) -> Result<Vec<String>> {
        retrying(|| self.try_list()).map_err(|failure| match failure {
            Failure::Status { status: 404, .. } => Error::UnknownModel {
                id: self.id.clone(),
            },
            failure => failure.explain(&self.id, "the list of files"),
        })
    }

    fn try_list(&self) -> Result<Vec<String>, Failure> {
        #[derive(Deserialize)]
        struct Listing {
            #[serde(default)]
            siblings: Vec<Listed>,
        }
        #[derive(Deserialize)]
        struct Listed {
            rfilename: String,
        }

        let path = format!("/api/models/{}?expand=siblings", self.id);
        let patience = environment::answer_timeout();
        let answer = (self.client).send(Method::GET, &path, None, patience, |_, _| true)?;
        let mut json = Vec::new();
        answer.read(|piece| {
            json.extend(piece);
            Ok(json.len() <= MAX_LISTING_BYTES)
        })?;
        if json.len() > MAX_LISTING_BYTES {
            let limit = MAX_LISTING_BYTES >> 20;
            let problem = format!("it is past the limit of {limit} MiB");
            return Err(Failure::BadAnswer(problem));
        }
        let listing: Listing = serde_json::from_slice(&json)
            .map_err(|_| Failure::BadAnswer("it is not the JSON that the hub sends".into()))?;
        let names = listing.siblings.into_iter().map(|file| file.rfilename);
        Ok(names.filter(|name| stays_inside(name)).collect())
    }

    /// Gives `None` if `revision`, which is [`MAIN`] or a commit, has no such file.
    pub(super) fn describe(&self, revision: &str, name: &str) -> Result<Option<Description>> {
        match retrying(|| self.try_describe(revision, name)) {
            Ok(description) => Ok(Some(description)),
            Err(Failure::Status {
                status: 404,
                code: None,
                ..
            }) => Ok(None),
            Err(Failure::Status { code, .. }) if code.as_deref() == Some("EntryNotFound") => {
                Ok(None)
            }
            Err(failure) => Err(failure.explain(&self.id, name)),
        }
    }

    fn try_describe(&self, revision: &str, name: &str) -> Result<Description, Failure> {
        // The first answer that has a header decides.
        let mut said = HashMap::new();
        let mut note = |answer: &Answer| {
            for name in [COMMIT, LINKED_ETAG, LINKED_SIZE] {
                if let Some(value) = answer.header(name) {
                    said.entry(name).or_insert_with(|| value.to_owned());
                }
            }
        };
        // A CDN's ETag is not the hub's checksum, and its signed URL may be good only for a GET.
        let follows = |redirect: &Answer, leaves_origin: bool| {
            note(redirect);
            let is_to_cdn = leaves_origin && redirect.header(COMMIT).is_some();
            !is_to_cdn && redirect.header(LINKED_SIZE).is_none()
        };
        let path = self.path_of(revision, name);
        let patience = environment::answer_timeout();
        let last = (self.client).send(Method::HEAD, &path, None, patience, follows)?;
        note(&last);
        let said = |name| said.get(name).map(String::as_str);

        let bad_header = |problem| Failure::BadAnswer(format!("the answer's {problem}"));
        let commit = match said(COMMIT) {
            Some(commit) if !is_commit(commit) => Err(bad_header("X-Repo-Commit is not a commit")),
            _ if revision != MAIN => Ok(revision),
            commit => commit.ok_or_else(|| bad_header("X-Repo-Commit is missing")),
        }?;
        let etag = said(LINKED_ETAG).or(last.header("ETag")).unwrap_or("");
        let etag = etag.trim_start_matches("W/").trim_matches('"');
        if etag.starts_with('/') || etag.contains("../") {
            return Err(bad_header("ETag is a path"));
        }
        // A mirror may pass on the ETag of Xet storage, which only looks like a SHA-256.
        let is_xet_hash = said(LINKED_ETAG).is_none() && last.header("X-Xet-Hash") == Some(etag);
        let is_hash =
            matches!(etag.len(), 40 | 64) && etag.bytes().all(|it| it.is_ascii_hexdigit());
        // The length of a redirect, or of a compressed answer, is not that of the file.
        let is_compressed = last.header("Content-Encoding") == Some("gzip");
        let is_plain = last.status() == 200 && !is_compressed;
        let own_length = last.header("Content-Length").filter(|_| is_plain);
        let size = said(LINKED_SIZE).or(own_length);
        Ok(Description {
            name: name.into(),
            commit: commit.into(),
            // Some servers give a length of 0 in every answer to a HEAD.
            size: size.and_then(|it| it.parse().ok()).filter(|&it| it > 0),
            etag: etag.into(),
            checksum: (is_hash && !is_xet_hash).then(|| etag.to_ascii_lowercase()),
        })
    }

    /// Asks for a file's bytes. The server may ignore the `range`.
    pub(super) fn get(&self, file: &Description, range: Option<&str>) -> Result<Answer, Failure> {
        let path = self.path_of(&file.commit, &file.name);
        let patience = environment::stall_timeout();
        (self.client).send(Method::GET, &path, range, patience, |_, _| true)
    }

    /// The error for a file that is needed and that the hub does not have.
    pub(super) fn lacking(&self, file: &str, cure: &'static str) -> Error {
        Error::Download {
            id: self.id.clone(),
            file: file.into(),
            cause: NO_SUCH_FILE.into(),
            cure,
        }
    }

    fn path_of(&self, revision: &str, name: &str) -> String {
        const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
            .remove(b'/')
            .remove(b'-')
            .remove(b'_')
            .remove(b'.');
        let name = utf8_percent_encode(name.trim_start_matches("./"), ESCAPED);
        format!("/{}/resolve/{revision}/{name}", self.id)
    }
}

/// Whether a file could not be had, for another reason than that the model has none.
pub(super) fn is_failed_transfer(error: &Error) -> bool {
    match error {
        Error::Download { cause, .. } => cause != NO_SUCH_FILE,
        error => matches!(error, Error::GatedModel { .. }),
    }
}
