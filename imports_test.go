package muster_test

import (
	"go/parser"
	"go/token"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	module = "github.com/muster/muster/"

	base      = "proto internal/util internal/api fsm/checks "
	secure    = base + "internal/security "
	jobFiles  = "internal/jobs/codepack internal/jobs/jobfile internal/jobs/transfer internal/jobs/workspace "
	consensus = secure + "fsm transport server internal/jobs/codepack "
	product   = consensus + "client internal/frontend internal/launch internal/registry internal/jobs "
)

// mayImport lists what the packages in each folder may import from outside that folder. The longest folder applies.
// Tests may import anything.
var mayImport = map[string]string{
	"proto":             "",
	"internal/util":     "",
	"fsm":               "proto internal/api/keyrange",
	"fsm/checks":        "proto",
	"internal/api":      base,
	"internal/security": base,
	"transport":         secure,
	"client":            secure + jobFiles,
	"server":            consensus,
	"server/member":     consensus + "internal/frontend",
	"internal/launch":   base + "client",
	"internal/registry": base + "client internal/launch",
	"internal/jobs":     secure + "client internal/launch",
	"internal/frontend": secure + jobFiles + "client internal/launch/runview internal/registry/trial",
	"internal/tools":    product,
	"internal/cli":      product + "internal/tools",
	"cmd":               "internal/cli internal/util internal/jobs",
	"internal/testkit":  product + "internal/tools",
	"cluster-test":      product + "internal/tools internal/testkit",
}

// mustNotReach lists what a package may not import, even through other packages.
var mustNotReach = map[string]string{
	"client":                 "fsm/internal server transport internal/frontend internal/jobs/outputs",
	"server":                 "client internal/frontend",
	"internal/testkit/needs": "internal/tools",
}

// within reports whether a package is in one of the folders.
func within(pkg, folders string) bool {
	contains := func(folder string) bool { return strings.HasPrefix(pkg+"/", folder+"/") }
	return slices.ContainsFunc(strings.Fields(folders), contains)
}

// moduleImports returns each package's imports from this module, on every operating system.
func moduleImports(t *testing.T) map[string][]string {
	imports := map[string][]string{}
	require.NoError(t, filepath.WalkDir(".", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && path != "." && (entry.Name()[0] == '.' || within(entry.Name(), "testdata node_modules")):
			return filepath.SkipDir
		case !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go"):
			return nil
		}
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.ImportsOnly)
		if err != nil {
			return err
		}
		pkg := filepath.Dir(path)
		for _, spec := range file.Imports {
			imported, ours := strings.CutPrefix(strings.Trim(spec.Path.Value, `"`), module)
			if ours && !slices.Contains(imports[pkg], imported) {
				imports[pkg] = append(imports[pkg], imported)
			}
		}
		return nil
	}))
	return imports
}

func TestImportsRunDown(t *testing.T) {
	imports := moduleImports(t)
	for pkg, all := range imports {
		home := ""
		for folder := range mayImport {
			if within(pkg, folder) && len(folder) > len(home) {
				home = folder
			}
		}
		if !assert.NotEmpty(t, home, "add the folder of %s to mayImport", pkg) {
			continue
		}
		for _, imported := range all {
			if !within(imported, home+" "+mayImport[home]) {
				t.Errorf("%s imports %s; pass in what it needs instead", pkg, imported)
			}
		}
	}
	for start, forbidden := range mustNotReach {
		reached := []string{start}
		assert.DirExists(t, start)
		for i := 0; i < len(reached); i++ {
			for _, imported := range imports[reached[i]] {
				if within(imported, forbidden) {
					t.Errorf("%s reaches %s, which %s imports", start, imported, reached[i])
				} else if !slices.Contains(reached, imported) {
					reached = append(reached, imported)
				}
			}
		}
	}
}
