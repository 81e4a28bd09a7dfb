// Package authtest has no code. Its tests hold whole members and proxies to
// docs/security.md, through every way in that they have.
package authtest
