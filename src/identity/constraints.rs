//! Name constraints on URIs (RFC 5280, 4.2.1.10), which hold a CA to a SPIFFE trust domain.
//!
//! webpki does not implement them, and refuses every chain that has one. So it is shown each such
//! CA with those constraints masked, checks the signatures against the certificates as they were
//! issued, and leaves the masked constraints to [`Masked::permits`]. All else is still its to check.

use std::net::Ipv4Addr;

use rustls::pki_types::{
    AlgorithmIdentifier, CertificateDer, InvalidSignature, SignatureVerificationAlgorithm,
};
use url::Url;
use webpki::VerifiedPath;
use x509_parser::{
    certificate::TbsCertificate,
    extensions::{GeneralName, GeneralSubtree},
    parse_x509_certificate,
};

/// The DER tags of two forms of name. Masking turns the first into the second, which webpki passes
/// over unless a certificate has a name of that form, and then refuses.
const URI: u8 = 0x86;
const REGISTERED_ID: u8 = 0x88;

/// The hosts that one CA's certificates may name in a URI.
#[derive(Debug, Default)]
pub struct Constraints {
    permitted: Vec<String>,
    excluded: Vec<String>,
}

/// The certificate with its URI constraints masked, and those constraints. Any that cannot be read
/// stay as they are, for webpki to refuse.
pub fn mask(der: &[u8]) -> (CertificateDer<'static>, Constraints) {
    let (mut masked, mut constraints) = (der.to_vec(), Constraints::default());
    if let Ok((_, certificate)) = parse_x509_certificate(der)
        && let Ok(Some(extension)) = certificate.name_constraints()
    {
        let mut take = |subtrees: &Option<Vec<GeneralSubtree>>| {
            let host = |subtree: &GeneralSubtree| {
                let GeneralName::URI(host) = subtree.base else { return None };
                // The parser gives a slice of `der`. Its tag and one or two bytes of length precede it.
                let start = host.as_ptr().addr().checked_sub(der.as_ptr().addr())?;
                let tag = start.checked_sub(if host.len() < 128 { 2 } else { 3 })?;
                *masked.get_mut(tag).filter(|tag| **tag == URI)? = REGISTERED_ID;
                Some(host.to_ascii_lowercase())
            };
            subtrees.iter().flatten().filter_map(host).collect()
        };
        constraints.permitted = take(&extension.value.permitted_subtrees);
        constraints.excluded = take(&extension.value.excluded_subtrees);
    }
    (masked.into(), constraints)
}

impl Constraints {
    fn is_empty(&self) -> bool {
        self.permitted.is_empty() && self.excluded.is_empty()
    }

    /// `example.org` is that host, and `.example.org` any host below it.
    fn permit(&self, uri: &str) -> bool {
        let host = Url::parse(uri).ok().and_then(|url| Some(url.domain()?.to_ascii_lowercase()));
        let Some(host) = host.filter(|host| is_host(host) && host.parse::<Ipv4Addr>().is_err())
        else {
            return false;
        };
        let covers =
            |base: &String| host == *base || (base.starts_with('.') && host.ends_with(base));
        // An exclusion that is not written as a host must not pass for one that excludes nothing.
        let excludes = |base: &String| covers(base) || !is_host(base);
        (self.permitted.is_empty() || self.permitted.iter().any(covers))
            && !self.excluded.iter().any(excludes)
    }

    fn permit_all_of(&self, certificate: &TbsCertificate) -> bool {
        let permitted = |name: &GeneralName| match name {
            GeneralName::URI(uri) => self.permit(uri),
            GeneralName::Invalid(..) => false,
            _ => true,
        };
        let names = certificate.subject_alternative_name();
        names.is_ok_and(|names| {
            names.is_none_or(|all| all.value.general_names.iter().all(permitted))
        })
    }
}

fn is_host(text: &str) -> bool {
    !text.is_empty()
        && !text.ends_with('.')
        && text.bytes().all(|b| b.is_ascii_alphanumeric() || b".-_".contains(&b))
}

/// The intermediates of one chain, as webpki is shown them.
#[derive(Debug)]
pub struct Masked {
    pub intermediates: Vec<CertificateDer<'static>>,
    changed: Vec<Changed>,
}

/// The signed part of an intermediate, as shown and as issued.
#[derive(Debug)]
struct Changed {
    shown: Vec<u8>,
    issued: Vec<u8>,
    constraints: Constraints,
}

impl Masked {
    pub fn new(intermediates: &[CertificateDer<'_>]) -> Self {
        let signed_part = |der: &[u8]| {
            Some(parse_x509_certificate(der).ok()?.1.tbs_certificate.as_ref().to_vec())
        };
        let mut changed = Vec::new();
        let show = |der: &CertificateDer<'_>| {
            let (masked, constraints) = mask(der);
            if !constraints.is_empty()
                && let Some((shown, issued)) = signed_part(&masked).zip(signed_part(der))
            {
                changed.push(Changed { shown, issued, constraints });
                return masked;
            }
            der.clone().into_owned()
        };
        Self { intermediates: intermediates.iter().map(show).collect(), changed }
    }

    /// Signatures and constraints are both found by this, so a certificate that gains the one is
    /// held to the other, even if the peer itself sent it masked.
    fn find(&self, shown: &[u8]) -> Option<&Changed> {
        self.changed.iter().find(|changed| changed.shown == shown)
    }

    pub fn as_issued<'m>(
        &'m self,
        algorithm: &'m dyn SignatureVerificationAlgorithm,
    ) -> AsIssued<'m> {
        AsIssued { algorithm, masked: self }
    }

    /// Whether each URI in `path` is permitted by every CA above its certificate.
    pub fn permits(&self, path: &VerifiedPath<'_>, root: &Constraints) -> bool {
        if root.is_empty() && self.changed.is_empty() {
            return true;
        }
        let mut above = Vec::from_iter(Some(root).filter(|root| !root.is_empty()));
        let intermediates = path.intermediate_certificates().rev().map(|each| each.der());
        intermediates.chain([path.end_entity().der()]).all(|der| {
            let Ok((_, certificate)) = parse_x509_certificate(&der) else { return false };
            let signed = &certificate.tbs_certificate;
            let permitted = above.iter().all(|constraints| constraints.permit_all_of(signed));
            above.extend(self.find(signed.as_ref()).map(|changed| &changed.constraints));
            permitted
        })
    }
}

/// Checks the signature of a masked certificate against what was really signed.
#[derive(Debug)]
pub struct AsIssued<'m> {
    algorithm: &'m dyn SignatureVerificationAlgorithm,
    masked: &'m Masked,
}

impl SignatureVerificationAlgorithm for AsIssued<'_> {
    fn verify_signature(
        &self,
        key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        let message = self.masked.find(message).map_or(message, |changed| &changed.issued);
        self.algorithm.verify_signature(key, message, signature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        self.algorithm.public_key_alg_id()
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.algorithm.signature_alg_id()
    }
}
