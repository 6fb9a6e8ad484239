//! A backup is lines of JSON: the agents' keys in Redis, and those in etcd that outlive a sidecar.
//! A restore only adds what is missing, so it never sets a newer record back, and calls may go on.

use std::io::{BufRead, Write};

use anyhow::{Context, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use etcd_client::{Client, Compare, CompareOp, PutOptions, Txn, TxnOp};
use serde::{Deserialize, Serialize};

use super::{
    NO_REDIS, Operator,
    registry_keys::{PREFIX, RegistryKeys, outlives_sidecar},
};
use crate::{
    protocol::now_ms,
    store::{KEYS_PAGE, Scan, StoredKey},
};

const FORMAT: u32 = 1;

/// Values are in base64.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Line {
    Format(u32),
    Redis {
        key: String,
        kind: String,
        expires_ms: Option<u64>,
        items: Vec<String>,
    },
    Etcd {
        key: String,
        value: String,
        expires_ms: Option<u64>,
    },
    /// How many keys came before, which shows that the backup is whole.
    End(u64),
}

impl Operator {
    /// Counts the keys.
    pub async fn back_up(&self, mut output: impl Write) -> anyhow::Result<u64> {
        let stores = self.in_use().await?;
        let mut redis = stores.redis.context(NO_REDIS)?.keyspace().await?;
        let mut etcd = stores.etcd.connect().await?;
        let mut write = |line: Line| anyhow::Ok(writeln!(output, "{}", serde_json::json!(line))?);
        write(Line::Format(FORMAT))?;

        // etcd first: its marks must name nothing that the backup of Redis lacks.
        let (mut keys, mut count) = (RegistryKeys::new(), 0);
        while let Some(page) = keys.page(&etcd).await? {
            for entry in page.into_iter().filter(outlives_sidecar) {
                let expires_ms = match entry.lease() {
                    0 => None,
                    lease => {
                        let seconds = etcd.lease_time_to_live(lease, None).await?.ttl();
                        Some(now_ms() + u64::try_from(seconds).unwrap_or(0) * 1000)
                    }
                };
                let value = BASE64_STANDARD.encode(entry.value());
                write(Line::Etcd { key: entry.key_str()?.to_owned(), value, expires_ms })?;
                count += 1;
            }
        }
        let mut scan = Scan::default();
        while let Some(keys) = redis.scan(&mut scan).await? {
            for stored in redis.read(&keys).await?.into_iter().filter(StoredKey::exists) {
                let StoredKey { key, kind, expires_ms, items } = stored;
                let items = items.iter().map(|item| BASE64_STANDARD.encode(item)).collect();
                write(Line::Redis { key, kind, expires_ms, items })?;
                count += 1;
            }
        }
        write(Line::End(count))?;
        output.flush()?;
        Ok(count)
    }

    /// Counts the keys that were added, and all that the backup has.
    pub async fn restore(&self, input: impl BufRead) -> anyhow::Result<(u64, u64)> {
        let mut lines = input.lines().enumerate().map(|(number, line)| {
            // serde's own error could quote a kept answer.
            let line = serde_json::from_str::<Line>(&line?).ok();
            line.with_context(|| format!("line {} is not that of a backup", number + 1))
        });
        match lines.next().transpose()? {
            Some(Line::Format(FORMAT)) => {}
            Some(Line::Format(other)) => bail!("this version cannot read format {other}"),
            _ => bail!("give what `reach stores backup` wrote on standard input"),
        }
        let stores = self.in_use().await?;
        let mut redis = stores.redis.context(NO_REDIS)?.keyspace().await?;
        let mut etcd = stores.etcd.connect().await?;
        let (mut page, mut added, mut count) = (Vec::new(), 0, 0);
        let promised = loop {
            match lines.next().transpose()? {
                Some(Line::Redis { key, kind, expires_ms, items }) => {
                    let items = items.iter().map(|item| BASE64_STANDARD.decode(item));
                    let items = items.collect::<Result<_, _>>()?;
                    page.push(StoredKey { key, kind, expires_ms, items });
                }
                Some(Line::Etcd { key, value, expires_ms }) => {
                    let value = BASE64_STANDARD.decode(value)?;
                    added += u64::from(add_to_etcd(&mut etcd, key, value, expires_ms).await?);
                }
                Some(Line::End(promised)) => break Some(promised),
                Some(Line::Format(_)) | None => break None,
            }
            count += 1;
            if page.len() == KEYS_PAGE {
                added += redis.write(&std::mem::take(&mut page), false).await?;
            }
        };
        added += redis.write(&page, false).await?;
        redis.confirm().await?;
        ensure!(promised == Some(count), "the backup is not whole: {added} keys of it were added");
        Ok((added, count))
    }
}

/// False if the key exists, or has expired.
async fn add_to_etcd(
    etcd: &mut Client,
    key: String,
    value: Vec<u8>,
    expires_ms: Option<u64>,
) -> anyhow::Result<bool> {
    ensure!(key.starts_with(PREFIX), "a key does not begin with {PREFIX}");
    let lease = match expires_ms.map(|at| at.saturating_sub(now_ms()).div_ceil(1000)) {
        None => 0,
        Some(0) => return Ok(false),
        Some(seconds) => etcd.lease_grant(seconds.try_into()?, None).await?.id(),
    };
    let absent = Compare::version(key.as_str(), CompareOp::Equal, 0);
    let put = TxnOp::put(key, value, Some(PutOptions::new().with_lease(lease)));
    Ok(etcd.txn(Txn::new().when([absent]).and_then([put])).await?.succeeded())
}
