package eggroll

import (
	"archive/zip"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"math"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/muster/muster/internal/jobs/codepack"
	"github.com/muster/muster/internal/jobs/workspace"
	eggrollpb "github.com/muster/muster/proto/eggroll"
)

// maxLinkBytes exceeds codepack's limit on a link's target, so that codepack reports the error.
const maxLinkBytes = 4 << 10

// packer turns a submission's files into a job's code archive. codepack checks the names and sizes.
type packer struct {
	*codepack.Writer
	script    string
	hasScript bool
}

func pack(to io.Writer, req *eggrollpb.SubmitJobRequest) error {
	p := packer{Writer: codepack.NewWriter(to), script: path.Clean(req.GetOptions()[ScriptOption])}
	// These folders are created beside the job's files, so reserve their names.
	err := errors.Join(p.Folder(workspace.Models), p.Folder(workspace.Logs), p.Folder(workspace.Result))
	if err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(req.GetFiles())) {
		content := req.GetFiles()[name]
		if err := p.File(p.note(name), 0, int64(len(content)), bytes.NewReader(content)); err != nil {
			return fmt.Errorf("files: %w", err)
		}
	}
	for _, folder := range slices.Sorted(maps.Keys(req.GetZippedFiles())) {
		if err := p.unzip(folder, req.GetZippedFiles()[folder]); err != nil {
			return fmt.Errorf("zipped_files[%.80q]: %w", folder, err)
		}
	}
	if !p.hasScript && !path.IsAbs(p.script) {
		return invalid(
			"the script %.200q is not among the job's files; one that is on the nodes needs an absolute path", p.script)
	}
	return p.Close()
}

// note records whether name is the script, which may also be a folder with a __main__.py. It returns name.
func (p *packer) note(name string) string {
	clean := path.Clean(name)
	p.hasScript = p.hasScript || clean == p.script || clean == path.Join(p.script, "__main__.py")
	return name
}

func (p *packer) unzip(folder string, content []byte) error {
	if err := p.Folder(folder); err != nil {
		return err
	}
	// Opening an archive takes memory for each entry, before the limit on a job's files applies. This counts the
	// entries' signatures, with room for those of archives that are stored inside it.
	const maxSignatures = 200_000
	if bytes.Count(content, []byte("PK\x01\x02")) > maxSignatures {
		return invalid("it has more than %d entries", maxSignatures)
	}
	archive, err := zip.NewReader(bytes.NewReader(content), int64(len(content)))
	if err != nil {
		return invalid("it is not a zip archive: %v", err)
	}
	for _, entry := range archive.File {
		// Some Windows tools write backslashes.
		name := strings.ReplaceAll(entry.Name, "\\", "/")
		if !filepath.IsLocal(name) {
			return invalid("the name %.200q leaves the job's folder", entry.Name)
		}
		if err := p.entry(folder+"/"+name, entry); err != nil {
			return err
		}
	}
	return nil
}

func (p *packer) entry(name string, entry *zip.File) error {
	if entry.Mode().IsDir() || strings.HasSuffix(name, "/") {
		return p.Folder(name)
	}
	content, err := entry.Open()
	if err != nil {
		return invalid("cannot read %.200q: %v", entry.Name, err)
	}
	defer content.Close()
	if entry.Mode()&fs.ModeSymlink != 0 {
		target, err := io.ReadAll(io.LimitReader(content, maxLinkBytes))
		return cmp.Or(err, p.Link(p.note(name), string(target)))
	}
	size := int64(min(entry.UncompressedSize64, math.MaxInt64))
	if err := p.File(p.note(name), entry.Mode(), size, content); err != nil {
		return err
	}
	// archive/zip checks the checksum and the declared size only at EOF.
	if _, err := io.Copy(io.Discard, content); err != nil {
		return invalid("%.200q is damaged: %v", entry.Name, err)
	}
	return nil
}
