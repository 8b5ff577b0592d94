//! Fetches a file in Xet storage over plain HTTP, which the hub allows and `hf-hub` 1.0.0 cannot do.
//!
//! It only stores the file's blob in the cache. `hf-hub` then finds the blob, and links to it.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use hf_hub::{HFError, HFResult};
use reqwest::redirect::Policy;
use reqwest::{Client, Method, Response, Url};

use super::file::HubFile;
use super::snapshot;
use super::watchdog::Reporter;

const MAX_REDIRECTS: usize = 10;
const LOCK_RETRY: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub(super) struct HttpClient {
    /// Follows no redirect, because the one that leads to the CDN is what describes a file.
    describer: Client,
    /// Follows redirects, and drops the token when one leaves the hub.
    downloader: Client,
    token: Option<String>,
}

impl HttpClient {
    pub(super) fn new(token: Option<String>) -> HFResult<Self> {
        let builder =
            || Client::builder().user_agent(concat!("hipgraph/", env!("CARGO_PKG_VERSION")));
        Ok(Self {
            describer: builder().redirect(Policy::none()).build()?,
            downloader: builder().build()?,
            token,
        })
    }

    /// Stores a file's blob and returns true, or returns false if the file is not in Xet storage.
    pub(super) async fn store_blob(self, file: HubFile, reporter: Arc<Reporter>) -> HFResult<bool> {
        let url = url(&file)?;
        let description = self.describe(url.clone()).await?;
        let field = |name| header(&description, name);
        let (Some(_), Some(etag)) = (
            field("x-xet-hash"),
            field("x-linked-etag").or(field("etag")),
        ) else {
            return Ok(false);
        };
        let etag = etag.trim_start_matches("W/").trim_matches('"');
        if etag.contains(['/', '\\']) {
            return Err(HFError::Other(format!(
                "its ETag `{etag}` cannot name a file"
            )));
        }
        let size = field("x-linked-size").or(field("content-length"));
        let size = size.and_then(|size| size.parse().ok()).unwrap_or(0);

        let (cache, model) = (file.hub.cache_dir(), snapshot::model_folder(&file.id));
        let lock = create(
            &cache
                .join(".locks")
                .join(&model)
                .join(format!("{etag}.lock")),
        )?;
        reporter.waiting(size);
        while let Err(cause) = lock.try_lock() {
            if let TryLockError::Error(cause) = cause {
                return Err(cause.into());
            }
            tokio::time::sleep(LOCK_RETRY).await;
            reporter.waiting(size);
        }
        let blobs = cache.join(model).join("blobs");
        if !blobs.join(etag).exists() {
            // A Xet transfer that was just given up may still write to its own unfinished file.
            let _ = fs::remove_file(blobs.join(format!("{etag}.incomplete")));
            let unfinished = blobs.join(format!("{etag}.http.incomplete"));
            self.download(url, create(&unfinished)?, &reporter).await?;
            fs::rename(unfinished, blobs.join(etag))?;
        }
        Ok(true)
    }

    /// Follows only the redirects within the hub, such as that of a model which was renamed.
    async fn describe(&self, mut url: Url) -> HFResult<Response> {
        for _ in 0..MAX_REDIRECTS {
            let response = self
                .send(&self.describer, Method::HEAD, url.clone())
                .await?;
            let next = header(&response, "location").and_then(|to| url.join(to).ok());
            match next.filter(|next| next.origin() == url.origin()) {
                Some(next) if header(&response, "x-xet-hash").is_none() => url = next,
                _ => return Ok(response),
            }
        }
        Err(HFError::Other("it has too many redirects".into()))
    }

    async fn download(&self, url: Url, mut to: File, reporter: &Reporter) -> HFResult<()> {
        let mut done_bytes = 0;
        reporter.arrived(done_bytes);
        let mut response = self
            .send(&self.downloader, Method::GET, url)
            .await?
            .error_for_status()?;
        while let Some(chunk) = response.chunk().await? {
            to.write_all(&chunk)?;
            done_bytes += chunk.len() as u64;
            reporter.arrived(done_bytes);
        }
        reporter.check_size(done_bytes)
    }

    async fn send(&self, client: &Client, method: Method, url: Url) -> reqwest::Result<Response> {
        let request = client.request(method, url);
        match &self.token {
            Some(token) => request.bearer_auth(token).send().await,
            None => request.send().await,
        }
    }
}

fn url(file: &HubFile) -> HFResult<Url> {
    let HubFile {
        hub,
        id,
        revision,
        name,
    } = file;
    let mut url = Url::parse(&format!("{}/{id}/resolve/{revision}", hub.endpoint()))?;
    if let Ok(mut path) = url.path_segments_mut() {
        path.extend(name.split('/'));
    }
    Ok(url)
}

fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Makes an empty file, and its folder.
fn create(path: &Path) -> std::io::Result<File> {
    path.parent().map(fs::create_dir_all).transpose()?;
    File::create(path)
}
