package promise

import (
	"flag"
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	_ "github.com/muster/muster/client" // so that a change to it outdates a cached result
)

const module = "github.com/muster/muster/"

var (
	public = []string{module + "client", module + "proto/muster/v1", module + "proto/muster/v1/musterrpc"}
	add    = flag.Bool("add", false, "add what is new to go.txt")
)

func goList(t *testing.T, args ...string) []string {
	cmd := exec.CommandContext(t.Context(), "go", append([]string{"list"}, args...)...)
	cmd.Dir, cmd.Stderr = "../..", t.Output()
	output, err := cmd.Output()
	require.NoError(t, err)
	return strings.Fields(string(output))
}

func TestNothingElseCanBeImported(t *testing.T) {
	libraries := goList(t, "-f", `{{if and .GoFiles (ne .Name "main") (ne (join .GoFiles " ") "doc.go")}}{{.ImportPath}}{{end}}`, "./...")
	assert.Equal(t, public, slices.DeleteFunc(libraries, func(path string) bool { return strings.Contains(path+"/", "/internal/") }))
}

func TestTheClientLinksNoServer(t *testing.T) {
	for _, path := range goList(t, append([]string{"-deps"}, public...)...) {
		assert.NotRegexp(t, `raft|bbolt|etcd|prometheus|cobra|aws|Azure|cloud|muster/internal/(fsm|server|transport|member)\b`, path)
	}
}

func TestTheGoAPIIsAsPromised(t *testing.T) {
	text, err := os.ReadFile("go.txt")
	require.NoError(t, err)
	promised, present := slices.Collect(strings.Lines(string(text))), listAPI(t)
	for _, line := range promised {
		assert.True(t, slices.Contains(present, line), "promised, but removed or changed: %s", line)
	}
	for _, line := range present {
		assert.NotContains(t, line, "/internal/", "no other module can name this type")
		assert.True(t, *add || slices.Contains(promised, line), "new; unexport it, or run 'make promise': %s", line)
	}
	if *add && !t.Failed() {
		require.NoError(t, os.WriteFile("go.txt", []byte(strings.Join(present, "")), 0o600))
	}
}

// listAPI has a line for each exported name, field and method. It leaves out
// generated code, which follows from the schemas.
func listAPI(t *testing.T) (lines []string) {
	files := token.NewFileSet()
	compiled := importer.ForCompiler(files, "gc", func(path string) (io.ReadCloser, error) {
		return os.Open(goList(t, "-export", "-f", "{{.Export}}", path)[0])
	})
	note := func(owner string, object types.Object) {
		if object.Exported() && !strings.HasSuffix(files.Position(object.Pos()).Filename, ".pb.go") {
			lines = append(lines, fmt.Sprintf("%s.%s %s\n", owner, object.Name(), describe(object)))
		}
	}
	for _, path := range public {
		pkg, err := compiled.Import(path)
		require.NoError(t, err)
		for _, name := range pkg.Scope().Names() {
			object := pkg.Scope().Lookup(name)
			note(pkg.Name(), object)
			if _, isType := object.(*types.TypeName); isType && object.Exported() {
				for _, member := range members(object.Type()) {
					note(pkg.Name()+"."+name, member)
				}
			}
		}
	}
	slices.Sort(lines)
	return lines
}

func members(of types.Type) (all []types.Object) {
	if structure, ok := of.Underlying().(*types.Struct); ok {
		for field := range structure.Fields() {
			all = append(all, field)
		}
	}
	for method := range types.NewMethodSet(types.NewPointer(of)).Methods() {
		all = append(all, method.Obj())
	}
	return all
}

func describe(object types.Object) string {
	switch object := object.(type) {
	case *types.Const:
		return "const " + object.Val().ExactString()
	case *types.TypeName:
		if _, ok := object.Type().Underlying().(*types.Struct); ok {
			return "type struct"
		}
		return "type " + spell(object.Type().Underlying())
	case *types.Func:
		// The names of parameters are free to change.
		s := object.Signature()
		return spell(types.NewSignatureType(nil, nil, nil, unnamed(s.Params()), unnamed(s.Results()), s.Variadic()))
	default:
		return spell(object.Type())
	}
}

func unnamed(tuple *types.Tuple) *types.Tuple {
	var all []*types.Var
	for v := range tuple.Variables() {
		all = append(all, types.NewParam(token.NoPos, nil, "", v.Type()))
	}
	return types.NewTuple(all...)
}

func spell(t types.Type) string {
	return types.TypeString(t, func(pkg *types.Package) string {
		if slices.Contains(public, pkg.Path()) {
			return pkg.Name()
		}
		return pkg.Path()
	})
}
