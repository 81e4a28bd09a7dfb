// Package certstest makes certificate authorities and certificates for tests,
// as PEM files in temporary directories.
package certstest

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"math/big"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const validity = 24 * time.Hour

// CA is a certificate authority.
type CA struct {
	// File holds the CA's certificate.
	File string

	t    testing.TB
	self Pair
}

// Pair is a certificate and its key.
type Pair struct {
	CertFile, KeyFile string
	Cert              *x509.Certificate

	key *ecdsa.PrivateKey
}

// NewCA returns a CA that nobody trusts yet.
func NewCA(t testing.TB) *CA {
	t.Helper()
	ca := &CA{t: t}
	ca.self = ca.sign(&x509.Certificate{
		Subject: pkix.Name{CommonName: "test CA " + rand.Text()[:6]}, NotAfter: time.Now().Add(2 * validity),
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
	})
	ca.File = ca.self.CertFile
	return ca
}

// Issue returns a client's certificate. With hosts, which are names or IP
// addresses, it is a server's too.
func (ca *CA) Issue(commonName string, hosts ...string) Pair {
	ca.t.Helper()
	return ca.IssueUntil(time.Now().Add(validity), commonName, hosts...)
}

// IssueUntil is Issue with an expiry, which may have passed.
func (ca *CA) IssueUntil(expiry time.Time, commonName string, hosts ...string) Pair {
	ca.t.Helper()
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: commonName}, NotAfter: expiry,
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	}
	if len(hosts) > 0 {
		template.ExtKeyUsage = append(template.ExtKeyUsage, x509.ExtKeyUsageServerAuth)
	}
	for _, host := range hosts {
		if ip := net.ParseIP(host); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else {
			template.DNSNames = append(template.DNSNames, host)
		}
	}
	return ca.sign(template)
}

// Revoke returns a file with a revocation list of just these certificates.
func (ca *CA) Revoke(pairs ...Pair) (file string) {
	ca.t.Helper()
	list := &x509.RevocationList{
		Number: big.NewInt(time.Now().UnixNano()), ThisUpdate: time.Now(), NextUpdate: time.Now().Add(validity),
	}
	for _, pair := range pairs {
		list.RevokedCertificateEntries = append(list.RevokedCertificateEntries,
			x509.RevocationListEntry{SerialNumber: pair.Cert.SerialNumber, RevocationTime: time.Now()})
	}
	der, err := x509.CreateRevocationList(rand.Reader, list, ca.self.Cert, ca.self.key)
	require.NoError(ca.t, err)
	return ca.write("X509 CRL", der)
}

func (ca *CA) sign(template *x509.Certificate) Pair {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(ca.t, err)
	template.NotBefore = time.Now().Add(-validity)
	signer := ca.self
	if template.IsCA {
		signer = Pair{Cert: template, key: key}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, signer.Cert, key.Public(), signer.key)
	require.NoError(ca.t, err)
	cert, err := x509.ParseCertificate(der)
	require.NoError(ca.t, err)
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	require.NoError(ca.t, err)
	return Pair{CertFile: ca.write("CERTIFICATE", der), KeyFile: ca.write("PRIVATE KEY", keyDER), Cert: cert, key: key}
}

func (ca *CA) write(kind string, der []byte) (file string) {
	file = filepath.Join(ca.t.TempDir(), "file.pem")
	require.NoError(ca.t, os.WriteFile(file, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o600))
	return file
}

// Overwrite fills a file, in place, with the contents of others.
func Overwrite(t testing.TB, file string, sources ...string) {
	t.Helper()
	var all []byte
	for _, source := range sources {
		text, err := os.ReadFile(source)
		require.NoError(t, err)
		all = append(all, text...)
	}
	require.NoError(t, os.WriteFile(file, all, 0o600))
}
