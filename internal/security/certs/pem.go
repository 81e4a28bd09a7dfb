package certs

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/muster/muster/internal/util/lists"
)

var (
	errPEMForPath   = errors.New("PEM text was given in place of a file's path")
	errTruncatedPEM = errors.New("a PEM block is damaged or cut short")
)

// blocks returns the PEM blocks of one type. It fails on a broken block, which encoding/pem would silently skip, so
// that a half-written bundle is not mistaken for a whole one.
func blocks(text []byte, kind string) (found [][]byte, err error) {
	whole := 0
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		if whole++; block.Type == kind {
			found = append(found, block.Bytes)
		}
	}
	if whole != bytes.Count(text, []byte("-----BEGIN")) {
		return nil, errTruncatedPEM
	}
	if found == nil {
		return nil, fmt.Errorf("there is no PEM block of type %s", kind)
	}
	return found, nil
}

// loadPair returns nil if neither file is named.
func loadPair(logger hclog.Logger, certFile, keyFile string) (*Reloading[*tls.Certificate], error) {
	if certFile == "" && keyFile == "" {
		return nil, nil
	}
	if certFile == "" || keyFile == "" {
		return nil, errors.New("a certificate and its key must be given together")
	}
	return Load(logger, func(contents ...[]byte) (*tls.Certificate, error) {
		if _, err := blocks(contents[0], "CERTIFICATE"); err != nil {
			return nil, err
		}
		if bytes.Contains(contents[1], []byte("ENCRYPTED PRIVATE KEY")) ||
			bytes.Contains(contents[1], []byte(",ENCRYPTED")) {
			return nil, errors.New("the key is encrypted; decrypt it with 'openssl pkey'")
		}
		pair, err := tls.X509KeyPair(contents[0], contents[1])
		return &pair, err
	}, certFile, keyFile)
}

// authorities are the CAs of one file. With a nil pool, TLS uses the system's.
type authorities struct {
	pool *x509.CertPool
	// expiry is the earliest expiry of any of the CAs.
	expiry time.Time
}

func loadAuthorities(logger hclog.Logger, file string) (*Reloading[authorities], error) {
	if file == "" {
		return nil, nil
	}
	return Load(logger, func(contents ...[]byte) (authorities, error) {
		found, err := blocks(contents[0], "CERTIFICATE")
		if err != nil {
			return authorities{}, err
		}
		cas := authorities{pool: x509.NewCertPool()}
		for _, der := range found {
			cert, err := x509.ParseCertificate(der)
			if err != nil {
				return authorities{}, err
			}
			cas.pool.AddCert(cert)
			if cas.expiry.IsZero() || cert.NotAfter.Before(cas.expiry) {
				cas.expiry = cert.NotAfter
			}
		}
		return cas, nil
	}, file)
}

// revocations is a set of revoked certificates. The CRL file comes from the operator, like the CA file, so neither its
// signature nor its age is checked.
type revocations map[revoked]bool

type revoked struct{ issuer, serial string }

// chainLink is the part of a certificate that a revocation check needs.
type chainLink struct {
	id   revoked
	name string
}

func linksOf(chains [][]*x509.Certificate) []chainLink {
	return lists.Map(slices.Concat(chains...), func(cert *x509.Certificate) chainLink {
		return chainLink{revoked{cert.Issuer.String(), cert.SerialNumber.String()}, cert.Subject.CommonName}
	})
}

func (r revocations) check(chain []chainLink) error {
	for _, link := range chain {
		if r[link.id] {
			return fmt.Errorf("the certificate of %q is revoked", link.name)
		}
	}
	return nil
}

func loadRevocations(logger hclog.Logger, file string) (*Reloading[revocations], error) {
	if file == "" {
		return nil, nil
	}
	return Load(logger, func(contents ...[]byte) (_ revocations, err error) {
		lists := contents // DER, as etcd takes it
		if bytes.Contains(contents[0], []byte("-----BEGIN")) {
			if lists, err = blocks(contents[0], "X509 CRL"); err != nil {
				return nil, err
			}
		}
		set := revocations{}
		for _, der := range lists {
			list, err := x509.ParseRevocationList(der)
			if err != nil {
				return nil, err
			}
			for _, entry := range list.RevokedCertificateEntries {
				set[revoked{list.Issuer.String(), entry.SerialNumber.String()}] = true
			}
		}
		return set, nil
	}, file)
}
