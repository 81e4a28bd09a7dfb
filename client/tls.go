package client

import "crypto/tls"

// TLS says whom the client trusts, and who it is. The files are PEM, and are
// read again for each connection, so they can be replaced while it runs.
//
// An https:// endpoint uses TLS and an http:// one does not. A bare host:port
// does if any field is set.
type TLS struct {
	// CAFile holds the CAs that sign the members' certificates. Without it, the system's are trusted.
	CAFile string
	// CertFile and KeyFile are the client's own, for members that ask for one.
	CertFile, KeyFile string
	// InsecureSkipVerify accepts any server's certificate.
	InsecureSkipVerify bool
	// Base, if set, supplies all that the fields above do not, such as certificates held in memory.
	Base *tls.Config
}
