// Package authtest has only tests. They check whole members and proxies against docs/security.md, through every
// protocol that those serve.
package authtest
